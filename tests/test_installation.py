"""Installed outside the checkout, from a wheel or a git URL, ckptorch runs the main job."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.needs import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]
SOURCES = ("ckptorch", "backends", "configs", "pyproject.toml", "setup.py", "README.md", "LICENSE")


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_carries_a_job(user, way):
    """Offline: the libraries are borrowed from the environment that runs the tests."""
    source, venv = user.root / "source", user.root / "venv"
    built = shutil.ignore_patterns("*.so", "launcher", "gzip", "__pycache__", "*.egg-info")
    source.mkdir()
    for name in SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, source / name, symlinks=True, ignore=built)
        else:
            shutil.copy(CHECKOUT / name, source)

    def run(*argv):
        done = subprocess.run(argv, cwd=source, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    pip = (sys.executable, "-m", "pip")
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    if way == "wheel":  # By way of an sdist, which must hold all that the wheel needs.
        run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check")
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-qm", "All")
        run(*pip, "wheel", *offline, "--wheel-dir=dist", f"git+file://{source}")
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", *offline, *source.glob("dist/*.whl"))
    shutil.rmtree(source)
    site = next(venv.glob("lib/*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    command = "for n in 1 2 3 4; do sleep 1; echo $n; done"
    file = user.write_job(command, walltime="3s", profile="htcondor-shared")
    argv = [venv / "bin/ckptorch", "submit", file, "--wait"]
    subprocess.run(argv, cwd=user.dir, env=user.env, check=True)
    assert user.stdout() == "1\n2\n3\n4\n" and user.status()["restores"] >= 1
    where = [venv / "bin/python", "-c", "import ckptorch_criu as c; print(c.__file__)"]
    assert Path(os.fsdecode(subprocess.check_output(where, cwd="/"))).is_relative_to(venv)
