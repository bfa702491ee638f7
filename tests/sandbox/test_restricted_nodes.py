"""Rehearsals and `check` on nodes that lack something. The checkpoint is never blamed for that."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from support.jobs import program, wait_for
from support.nodes import prepare_node

pytestmark = pytest.mark.needs("criu")

# Stands in for a kernel that has no mount_setattr, or no overlays for users.
OLD_KERNEL = """
import errno, os
from ckptorch.sandbox import linux
lacks, call = os.environ["KERNEL_LACKS"], linux._call
def refuse(function, *arguments, **options):
    if lacks == "mount_setattr" and (function, arguments[0]) == ("syscall", 442):
        raise OSError(errno.ENOSYS, "syscall")
    if lacks == "overlay" and (function, arguments[0]) == ("mount", b"overlay"):
        raise OSError(errno.EPERM, "mount")
    return call(function, *arguments, **options)
linux._call = refuse
"""


def take_away(user, feature):
    if feature == "network namespaces":
        prepare_node(user, "echo 0 > /proc/sys/user/max_net_namespaces")
    else:
        (user.root / "sitecustomize.py").write_text(OLD_KERNEL)
        user.env |= {"PYTHONPATH": str(user.root), "KERNEL_LACKS": feature}


@pytest.mark.slow
def test_a_program_and_its_files_in_the_working_directory_are_proven(user):
    """With its two layers on two file systems, an overlay's files have one device number in
    /proc/PID/maps and another in `stat`. Before Linux 6.8 they always do."""
    shutil.copy("/bin/dash", user.dir / "program")
    command = ["./program", "-c", '"$@"; exit', "sh", *program("many_files")]
    user.submit(command, engine="criu", checkpoint={"rehearse": "always", "scratch": "/dev/shm"})
    wait_for((user.dir / "ready").exists)
    user("checkpoint", "job")
    wait_for(lambda: any(map(user.events, ("proven", "setback", "notice"))))
    assert user.events("proven"), user.events("notice") + user.events("setback")


def test_without_mount_setattr_the_real_files_are_still_safe(user):
    take_away(user, "mount_setattr")
    prepare_node(
        user,
        "mkdir -p other/covered own; mount -t tmpfs none other/covered; "
        "mount -t tmpfs -o nosuid,nodev,noexec,noatime none other",
    )
    code = """
        import os, pathlib
        from ckptorch.sandbox import isolation
        here = pathlib.Path.cwd()
        isolation.isolate([here / "own"], here / "private")
        (here / "own" / "file").touch()
        print([os.access(here / name, os.W_OK) for name in ("own", "private", "other", ".")])
    """
    argv = [*user.prefix, sys.executable, "-c", textwrap.dedent(code)]
    printed = subprocess.check_output(argv, cwd=user.dir, env=user.env, text=True, timeout=60)
    assert printed == "[True, True, False, False]\n"
    assert not (user.dir / "own" / "file").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "way_out"),
    [("overlay", "--no-sandbox"), ("network namespaces", "Without --no-network")],
)
def test_without_a_sandbox_checkpoints_are_unproven_and_good(user, counter, feature, way_out):
    take_away(user, feature)
    counter.submit(checkpoint={"rehearse": "always"})
    counter.save_at(1)
    warning = wait_for(lambda: user.events("notice"))[0]["message"]
    assert "unproven" in warning and feature in warning
    counter.finish()
    assert not user.events("setback")
    refusal = user("check", "job.yaml", "--no-network", status=70).stderr
    assert feature in refusal and way_out in refusal


@pytest.fixture
def project(user):
    """Makes the user's folder a setgid one of a group that is not their primary one."""
    groups = set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("this user has only one group")
    os.chown(user.dir, -1, min(groups))
    user.dir.chmod(0o2770)
    (user.dir / "out").mkdir()
    (user.dir / "out" / "log").write_text("real\n")


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_rehearsal_works_in_a_project_folder(user):
    loop = "n=0; while :; do n=$((n+1)); echo $n >> out/log; : > out/$n; echo $n; sleep 0.1; done"
    user.submit(loop, engine="criu", checkpoint={"rehearse": "always"})
    user.wait_for_output("2\n")
    user("checkpoint", "job")
    wait_for(lambda: any(map(user.events, ("proven", "setback", "notice"))))
    assert user.events("proven"), user.events("notice") + user.events("setback")
    lines = (user.dir / "out" / "log").read_text().split()
    assert lines == ["real", *map(str, range(1, len(lines)))]


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_check_works_in_a_project_folder_or_says_why_not(user):
    loop = "for n in $(seq 20); do echo $n >> out/log || exit; : > out/new; sleep 0.1; done"
    file = user.write_job(loop, engine="criu")
    assert "identical" in user("check", file, "--cycles=1").stdout
    assert (user.dir / "out" / "log").read_text() == "real\n"

    os.truncate(user.dir / "out" / "log", 100 << 20)  # Too large to be copied on a guess.
    assert "primary one. Running `newgrp`" in user("check", file, status=70).stderr
