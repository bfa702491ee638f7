"""The ways to save and restore a program that cost.py compares."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from rig import PROGRAMS, User

from ckptorch import Job
from ckptorch.base.processes import wait_until
from ckptorch.record.lease import current_owner
from ckptorch.sandbox.container import Container
from ckptorch_criu.install import installed_criu

_PATIENCE_S = 600.0


def until(condition) -> None:
    if not wait_until(condition, _PATIENCE_S, longest_nap=0.005):
        raise TimeoutError


class Saver:
    """Runs a shell command beside the metronome, in a folder of its own."""

    def __init__(self, root: Path, command: str) -> None:
        root.mkdir()
        self.user = User(root)
        self.dir = self.user.dir
        self.store = root / "store"
        self.command = f"{sys.executable} -I -S {PROGRAMS}/metronome.py & exec {command}"

    def gaps_since(self, moment: float) -> list[tuple[float, float]]:
        path = self.dir / "gaps"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        gaps = [(float(start), float(end)) for start, end in map(str.split, lines)]
        return [gap for gap in gaps if gap[1] > moment]

    def stored_files(self) -> list[Path]:
        return [path for path in self.store.rglob("*") if path.is_file()]

    def sync(self) -> int:
        for path in (*self.stored_files(), self.store):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return sum(path.stat().st_size for path in self.stored_files())

    def drop_cache(self) -> None:
        for path in self.stored_files():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def prepare_save(self) -> None:
        """What is not counted as part of a save."""


class Ckptorch(Saver):
    def __init__(self, root: Path, command: str, engine: str, **keys: object) -> None:
        super().__init__(root, command)
        policy = {"every": "never", "dir": self.store, **keys.pop("checkpoint", {})}
        self.user.write_job(self.command, engine=engine, checkpoint=policy, **keys)

    def start(self) -> None:
        self.restore()
        self.user.wait_for_events("started")

    def restore(self) -> None:
        self._run = self.user.start("run", "job.yaml")

    def save(self) -> int:
        job = Job(self.user.job_dir())
        job.checkpoint()
        return job.checkpoints()[-1].new_bytes

    def save_and_stop(self) -> None:
        Job(self.user.job_dir()).pause()
        self._run.wait()

    def close(self) -> None:
        if current_owner(self.user.job_dir()):
            Job(self.user.job_dir()).cancel()
        self._run.wait()

    def supervisor(self) -> psutil.Process:
        return psutil.Process(self._run.pid)


class _Raw(Saver):
    """ckptorch lends only namespaces, without which CRIU needs root and DMTCP listens to all."""

    _container: Container | None = None

    def close(self) -> None:
        if self._container:
            self._container.close()

    def prepare_save(self) -> None:
        """The last checkpoint stays until the next is complete, as it has to in real use."""
        earlier = self.store.with_name("earlier")
        shutil.rmtree(earlier, ignore_errors=True)
        if self.store.exists():
            self.store.rename(earlier)
        self.store.mkdir()

    def _contain(self) -> None:
        self.close()
        self._container = Container(namespaces=True, own_network=True)

    def _spawn(self, *argv: object, log: str = os.devnull, **options: bool) -> int:
        assert self._container
        words = [shutil.which(str(argv[0])), *argv[1:]]
        return self._container.spawn(words, env=os.environ, log=log, cwd=str(self.dir), **options)

    def _call(self, *argv: object) -> None:
        log = self.user.root / "engine.log"
        pid = self._spawn(*argv, log=log, helper=True, privileged=True)
        until(lambda: self._container.poll(pid) is not None)
        if status := self._container.poll(pid):
            raise subprocess.CalledProcessError(status, argv, log.read_text()[-2000:])


class RawCriu(_Raw):
    def start(self) -> None:
        self._contain()
        self._container.set_last_pid(1000)
        self._root = self._spawn("sh", "-c", self.command)

    def save(self) -> int:
        self._criu("dump", f"--tree={self._root}", "--leave-running")
        return self.sync()

    def save_and_stop(self) -> None:
        self._criu("dump", f"--tree={self._root}")
        self.sync()

    def restore(self) -> None:
        self._contain()
        self._criu("restore", "--restore-detached")

    def _criu(self, *options: str) -> None:
        common = ("--unprivileged", "--manage-cgroups=ignore", f"--images-dir={self.store}")
        self._call(installed_criu() or "criu", *options, *common)


class RawDmtcp(_Raw):
    def __init__(self, root: Path, command: str, *options: str) -> None:
        super().__init__(root, command)
        self._options = options
        self._places = ("--ckptdir", self.store, "--tmpdir", root)

    def start(self) -> None:
        self.prepare_save()
        self._contain()
        self._spawn("dmtcp_launch", *self._places, *self._options, "sh", "-c", self.command)

    def save(self) -> int:
        # The command returns at once. The coordinator writes this when all images are complete.
        script = self.dir / "dmtcp_restart_script.sh"
        script.unlink(missing_ok=True)
        # It is refused for a moment after a restart.
        self._call("timeout", "60", "sh", "-c", "until dmtcp_command -c; do sleep 0.01; done")
        until(lambda: script.exists() or (self.store / script.name).exists())
        return self.sync()

    def save_and_stop(self) -> None:
        self.save()
        time.sleep(0.1)
        self.close()

    def restore(self) -> None:
        self._contain()
        images = self.store.glob("*.dmtcp")
        self._spawn("dmtcp_restart", *self._places, *images, fixed_addresses=True)
