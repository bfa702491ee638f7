"""The wheel that `make wheel` builds, on a system as old as RHEL 8.

That system is assembled from conda-forge's glibc 2.28, Python, bash and coreutils. It has no apt,
dpkg, ar, tar or compiler, and nothing of this machine but /proc, /dev and /sys.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import patch

import pytest

from ckptorch_criu.pins import load_pins
from ckptorch_criu.unpack import unpack
from support.jobs import EXAMPLES
from support.mirror import Mirror, pins_for, real_packages
from support.needs import CHECKOUT, OLD_SYSTEM

pytestmark = [pytest.mark.slow, pytest.mark.needs("oldsystem")]


def sysroot(version):
    return CHECKOUT / ".tools" / f"glibc-{version}" / "x86_64-conda-linux-gnu" / "sysroot"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([CHECKOUT / "scripts" / "wheel", directory], check=True)
    (built,) = directory.iterdir()
    return built


def c_parts():
    """The path in a wheel of all that setup.py compiles."""
    with patch("setuptools.setup") as setup:
        runpy.run_path(str(CHECKOUT / "setup.py"))
    names = (extension.name for extension in setup.call_args.kwargs["ext_modules"])
    return {name.replace(".", "/") + (".so" if ".lib" in name else "") for name in names}


def test_every_c_part_loads_under_older_and_newer_glibcs(wheel, tmp_path):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        compiled = {name for name in archive.namelist() if archive.read(name)[:4] == b"\x7fELF"}
        archive.extractall(tmp_path, compiled)
    assert compiled == c_parts()

    (tmp_path / "sid").mkdir()
    unpack(real_packages().values(), tmp_path / "sid")
    glibcs = [sysroot("2.17") / "lib64", sysroot("2.28") / "lib64", tmp_path / "sid" / "lib"]
    getconf = (sysroot("2.17") / "usr/bin/getconf", "GNU_LIBC_VERSION")
    tracker = tmp_path / "ckptorch/native/libtracker.so"
    seen, failures = set(), []
    for glibc in glibcs:
        loader = (glibc / "ld-linux-x86-64.so.2", "--library-path", glibc)
        for part in sorted(compiled):
            if part.endswith(".so"):  # A job has the tracker before any other library.
                argv, env = getconf, {"LD_PRELOAD": f"{tracker}:{tmp_path / part}"}
            else:  # This makes the loader resolve every symbol, and then stop.
                argv, env = [tmp_path / part], {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "1"}
            env["LD_BIND_NOW"] = "1"
            done = subprocess.run([*loader, *argv], env=env, capture_output=True, text=True)
            if done.returncode or done.stderr or "not found" in done.stdout:
                failures.append(f"{part} under {glibc}: {done.returncode} {done.stderr}")
            seen.update(re.findall(r"^glibc 2\.(\d+)", done.stdout))
    assert not failures, "\n".join(failures)
    assert len(seen) == 3 and sorted(seen)[:2] == ["17", "28"] and int(max(seen)) > 40


class OldSystem:
    """Runs commands in that root file system, as the same ordinary user."""

    def __init__(self, home, wheel):
        self.home = home
        for name in ("work", "tmp"):
            (home / name).mkdir()
        shutil.copy(wheel, home / "work")
        shutil.copytree(EXAMPLES / "demo", home / "work", dirs_exist_ok=True)
        self.env = {"HOME": "/home/user", "PATH": "/home/user/.local/bin:/usr/bin"}

    def __call__(self, script, *, network=False, status=0):
        argv = [
            OLD_SYSTEM / "bin" / "bwrap",
            *("--die-with-parent", "--unshare-user", "--unshare-pid"),
            *(() if network else ("--unshare-net",)),
            *("--ro-bind", sysroot("2.28") / "lib64", "/lib64"),
            *("--ro-bind", OLD_SYSTEM, OLD_SYSTEM),
            *("--symlink", OLD_SYSTEM / "bin", "/usr/bin", "--dir", "/bin"),
            *("--symlink", "/usr/bin/bash", "/bin/sh"),
            *("--symlink", OLD_SYSTEM / "lib/libgcc_s.so.1", "/usr/lib64/libgcc_s.so.1"),  # For uv.
            *("--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"),
            *("--bind", self.home, "/home/user", "--bind", self.home / "tmp", "/tmp"),
            *("--chdir", "/home/user/work", "/bin/sh", "-ec", script),
        ]
        done = subprocess.run(argv, env=self.env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr if status else done.stdout

    def install_with(self, tool):
        wheels = f"--no-index --find-links {OLD_SYSTEM}/wheels"
        self(f"python -m pip install --quiet --no-compile {wheels} --target ~/tool {tool}")
        install = {
            "uv": f"~/tool/bin/uv tool install --offline --compile-bytecode {wheels}",
            "pipx": f"PYTHONPATH=~/tool PIP_NO_INDEX=1 PIP_FIND_LINKS={OLD_SYSTEM}/wheels"
            " python -m pipx install",
        }
        self(f"{install[tool]} ./ckptorch-*.whl")


@pytest.fixture
def old(tmp_path, wheel):
    return OldSystem(tmp_path, wheel)


@pytest.mark.heavy
def test_an_old_system_installs_from_a_mirror_and_a_bundle_and_carries_the_demo(old):
    old("for tool in apt-get dpkg ar tar cc gcc; do if command -v $tool; then exit 1; fi; done")
    facts = old("python -c 'import os; print(os.confstr(\"CS_GNU_LIBC_VERSION\"), os.getuid())'")
    assert facts == f"glibc 2.28 {os.getuid()}\n"
    old.install_with("uv")
    packages = real_packages()
    if packages.keys() != {pin.path for pin in load_pins().packages}:  # The mirror has moved on.
        next(old.home.glob(".local/share/uv/**/pins.json")).write_bytes(pins_for(packages))

    with Mirror(packages) as mirror:
        old.env["https_proxy"] = mirror.address  # So that no public address is ever tried.
        assert "run under criu" in old(f"ckptorch setup --mirror {mirror.url}", network=True)
        old(f"ckptorch setup --mirror {mirror.url} --pack criu.zip", network=True)
        mirror.cut_short.update(packages)
        failing = f"ckptorch setup --mirror {mirror.url} --pack criu.zip"
        assert "cut short" in old(failing, network=True, status=70)

    old.env["XDG_DATA_HOME"] = "/home/user/offline"
    assert "(/home/user/offline/ckptorch/criu/criu)" in old("ckptorch setup --from criu.zip")
    damaged = "head -c 1000000 criu.zip > cut.zip; ckptorch setup --from cut.zip"
    assert "cut short" in old(damaged, status=70)

    plain = [sys.executable, EXAMPLES / "demo" / "primes.py", "24"]
    with subprocess.Popen(plain, stdout=subprocess.PIPE, text=True) as expected:
        old("ckptorch submit job.yaml --wait")
        assert old("ckptorch logs demo") == expected.stdout.read()
    status = json.loads(old("ckptorch status demo --json"))
    assert (status["state"], status["engine"]) == ("completed", "criu") and status["restores"] >= 1


@pytest.mark.heavy
def test_pipx_installs_it_and_a_criu_in_the_releases_layout_serves(old):
    old.install_with("pipx")
    criu = old.home / ".local/share/ckptorch/criu"
    criu.mkdir(parents=True)
    unpack(real_packages().values(), criu)
    for name in ("libdl.so.2", "libpthread.so.0", "librt.so.1"):  # The release left these out.
        (criu / "lib" / name).unlink()
    assert json.loads(old("ckptorch doctor --json"))["engine"] == "criu"
