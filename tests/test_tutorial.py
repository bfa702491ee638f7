"""The tutorial's commands, taken from its page, carry its script across a real SLURM time limit."""

import re
import subprocess
from pathlib import Path

import pytest

from support.needs import CHECKOUT

PAGE = (CHECKOUT / "docs/getting-started/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
@pytest.mark.needs("criu", "slurm")
def test_the_tutorial_crosses_a_time_limit_and_ends_as_a_plain_run(slurm_user, tmp_path):
    user = slurm_user
    (user.dir / "ckptorch").symlink_to(CHECKOUT)
    folder = user.dir / "tutorial"
    # The reader gets a new home directory, but keeps the CRIU that `ckptorch setup` installed.
    user.env.setdefault("XDG_DATA_HOME", str(Path.home() / ".local/share"))
    user.env.update(HOME=str(user.dir), CKPTORCH_HOME=str(user.dir / ".ckptorch"))

    def type_in(commands, cwd):
        argv = ["bash", "-e", "-o", "pipefail", "-c", "".join(commands)]
        done = subprocess.run(argv, cwd=cwd, env=user.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}\n{user.log()}"
        return done.stdout

    *steps, clean_up = blocks("sh")
    script = CHECKOUT / "examples/tutorial/train.py"
    options = {"cwd": tmp_path, "env": user.env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["python3", script], **options) as plain:
        printed = type_in(steps, user.dir)
        plain_output = plain.stdout.read()

    status = user.status("train")
    assert (status["state"], status["scheduler"]) == ("completed", "slurm")
    assert status["restores"] >= 1
    assert user.stdout("train") == plain_output

    # What the page shows, where that does not vary from run to run.
    assert re.search(r"^criu +identical ", printed, re.MULTILINE)
    assert blocks("text")[-1] in printed
    assert set(blocks("yaml")[0].splitlines()) <= set((folder / "job.yaml").read_text().split("\n"))
    assert "Timeline" in (folder / "train-report.html").read_text()

    type_in([clean_up], folder)
    assert not user.job_dir("train").exists()
    for name in ("losses.csv", "model.json"):
        assert (folder / name).read_bytes() == (tmp_path / name).read_bytes()
