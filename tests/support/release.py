"""Installs the released commit from git history, and upgrades it in place to today's code."""

import fcntl
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import msgspec
import pytest

from support.jobs import CKPTORCH
from support.needs import CHECKOUT, GIT, RELEASE, RELEASE_ARCHIVE, require

_CACHE = Path.home() / ".cache" / "ckptorch-tests"
_LIBRARIES = sysconfig.get_path("purelib")
_DEPENDENCIES = Path(msgspec.__file__).parents[1]  # The container keeps them in another folder.

# Every Python of the environment runs this as it starts, and so notes which ckptorch it finds.
_WITNESS = """\
import importlib.util, json, sys

try:
    with open({log!r}, "a") as log:
        log.write(json.dumps([importlib.util.find_spec("ckptorch").origin, sys.orig_argv]) + "\\n")
except OSError:  # A rehearsal's sandbox is read-only.
    pass
"""


def run(*argv, **options):
    """Returns the output of a command that has to succeed."""
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _build(target):
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        archive, source, built = (Path(folder, name) for name in ("source.tar", "source", "built"))
        source.mkdir()
        if RELEASE_ARCHIVE.exists():
            archive = RELEASE_ARCHIVE
        else:
            run(*GIT, "archive", f"--output={archive}", RELEASE)
        run("tar", "-xf", archive, "-C", source)
        offline = ("--no-deps", "--no-index", "--no-build-isolation")
        run(sys.executable, "-m", "pip", "install", *offline, "--target", built, source)
        built.rename(target)


@pytest.fixture(scope="session")
def built_release():
    """The folder that pip installed the release into. It is built once, and kept between runs."""
    require("release")
    target = _CACHE / f"release-{RELEASE[:7]}-{sys.implementation.cache_tag}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _build(target)
    return target


class Environment:
    """A virtual environment that holds the release until `upgrade` is called.

    Its Python keeps its path, which queued batch scripts name. It borrows the libraries of the
    environment that runs the tests, so nothing is downloaded.
    """

    def __init__(self, path, built_release):
        venv.create(path, symlinks=True)
        self.python = path / "bin/python"
        self.ckptorch = path / "bin/ckptorch"
        self.site_packages = next(path.glob("lib/*/site-packages"))
        self._log = path / "processes.jsonl"
        self._released = [self.site_packages / each.name for each in built_release.glob("ckpt*")]
        for package in self._released:
            shutil.copytree(built_release / package.name, package)
        (self.site_packages / "witness.py").write_text(_WITNESS.format(log=str(self._log)))
        self._install(built_release / "bin/ckptorch", _DEPENDENCIES)

    def _install(self, script, path_line):
        (self.site_packages / "borrowed.pth").write_text(f"{path_line}\nimport witness\n")
        body = Path(script).read_text().partition("\n")[2]
        self.ckptorch.write_text(f"#!{self.python}\n{body}")
        self.ckptorch.chmod(0o755)

    def upgrade(self):
        """Deletes the release's files, as pip would, and puts today's code in their place."""
        for package in self._released:
            shutil.rmtree(package)
        # Unlike a plain path, this also follows the editable install of the checkout.
        self._install(CKPTORCH, f"import site; site.addsitedir({_LIBRARIES!r})")

    def activate(self, user):
        """From now on, the user's `ckptorch` is the one in this environment."""
        user.prefix = ["bash", "-c", 'exec "$0" "${@:2}"', str(self.ckptorch)]
        user.env["PATH"] = f"{self.python.parent}:{user.env['PATH']}"

    def versions_run(self, argument):
        """Which code the processes with this argument ran, in order: "release" or "today"."""
        processes = map(json.loads, self._log.read_text().splitlines())
        versions = [self._version(origin) for origin, argv in processes if str(argument) in argv]
        return list(dict.fromkeys(versions))

    def _version(self, origin):
        if Path(origin).is_relative_to(self.site_packages):
            return "release"
        assert Path(origin).is_relative_to(CHECKOUT), origin
        return "today"


@pytest.fixture
def environment(tmp_path, built_release):
    return Environment(tmp_path / "venv", built_release)


@pytest.fixture
def early_user(user, environment):
    """A user who has the release, until the test calls `environment.upgrade()`."""
    environment.activate(user)
    return user
