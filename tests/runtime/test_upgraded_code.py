"""A job goes on with the code that it had loaded, even if that is upgraded while the job waits."""

import shutil
import subprocess
from itertools import count

import pytest

from support.nodes import across_nodes

MAIN = r"""#include <stdio.h>
#include <unistd.h>
int version(void);
int main(void) {
    for (int step = 0, allowed; step < 6; usleep(20000)) {
        FILE *gate = fopen("gate", "r");
        fscanf(gate, "%d", &allowed);
        fclose(gate);
        if (allowed > step)
            dprintf(1, "step %d: %d %d\n", step++, VERSION, version());
    }
}"""


def install(prefix, version):
    """The program keeps its name. Its library moves to another name, in another folder."""
    shutil.rmtree(prefix, ignore_errors=True)
    (library := prefix / f"lib-{version}" / f"libv.so.{version}").parent.mkdir(parents=True)
    for source, *options in (
        (f"int version(void) {{ return {version}; }}", "-shared", "-fPIC", "-o", library),
        (MAIN, "-xnone", library, f"-DVERSION={version}", "-o", prefix / "program"),
    ):
        subprocess.run(["gcc", "-xc", "-", *options], input=source, text=True, check=True)


@pytest.mark.slow
def test_the_job_alone_sees_its_old_program_and_library(user, engine):
    prefix, versions = user.root / "software", count(1)
    install(prefix, next(versions))
    output = across_nodes(
        user, [prefix / "program"], engine, between=lambda: install(prefix, next(versions))
    )
    assert output == "".join(f"step {step}: 1 1\n" for step in range(6))
    assert sorted(each.name for each in prefix.iterdir()) == ["lib-6", "program"]
    assert "goes on with the old version" in user.status()["warnings"][0]
    first, *later = (each["new_bytes"] for each in user.events("saved"))
    assert engine == "dmtcp" or max(later) < first / 2
