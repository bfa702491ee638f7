"""The real tracking library, logs and rollback around a plain shell, with no engine."""

import os
import shutil
import subprocess

import psutil

from ckptorch import native
from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap
from ckptorch.control.conflicts import rescue
from ckptorch.files.decision import DEATH_MARGIN_NS
from ckptorch.files.keeper import FileKeeper
from ckptorch.files.plan import Target
from ckptorch.spec.model import CheckpointPolicy
from ckptorch.store import Store


class Folder:
    """A job in the folder `work`. `run` acts as the job, and `other` as somebody else."""

    def __init__(self, root, name="job"):
        self.work, self.scratch = root / "work", root / f"scratch-{name}"
        self.job = self.work / ".ckptorch" / name
        for directory in (self.job, self.scratch / "lib", self.scratch / "mailbox"):
            directory.mkdir(parents=True)
        for file in ("job.json", "journal.log"):
            (self.job / file).touch()
        self.env = {**os.environ, "LD_PRELOAD": shutil.copy(native.TRACKER, self.scratch / "lib")}
        self.store = Store(self.job / "checkpoints")
        self.policy, self.warnings = {}, []
        self.keeper = self._shell = None

    def go_back(self, target=None, choice=None):
        """Cancel the job if it runs, roll its files back, and start a new shell for it."""
        self.stop()
        self.keeper = FileKeeper(
            directory=self.job,
            mailbox=self.scratch / "mailbox",
            store=self.store,
            paths=PathMap({}),
            workdir=str(self.work),
            private=[],
            exempt=[str(self.scratch)],
            policy=CheckpointPolicy(**self.policy),
            warn=self.warnings.append,
            pids=self._pids,
        )
        target = target or Target()
        touched = self.keeper.roll_back(target, self.keeper.plan(target, choice))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._shell = subprocess.Popen(["bash", "-e"], cwd=self.work, env=self.env, **pipes)
        self.keeper.watch()
        return touched

    def run(self, script, *, look=True):
        if not self._shell:
            self.go_back()
        print(f"{script}\necho done", file=self._shell.stdin, flush=True)
        assert self._shell.stdout.readline() == "done\n", script
        if look:
            self.keeper.look()

    def other(self, script):
        subprocess.run(["bash", "-ec", script], cwd=self.work, check=True)

    def save(self, *pids):
        self.run(":")
        open_files = OpenFiles()
        open_files.scan([*self._pids(), *pids])
        with self.store.writer() as writer, self.keeper.new_snapshot() as made:
            self.keeper.capture(made, writer, open_files)
            writer.commit(len(self.store.numbers()) + 1, b"")
        self.keeper.watch()
        globs = self.policy.get("files", ())
        return Target(made.files, globs, made.at, made.inputs, has_processes=True)

    def pause(self):
        target = self.save()
        self.stop(has_run=False)
        return target

    def stop(self, *, has_run=True):
        if self.keeper:
            self.keeper._claims.set_paused(True)
        if self._shell:
            with self._shell:
                self._shell.kill()
        if self.keeper:
            self.keeper.close(has_run=has_run)
        self.keeper = self._shell = None

    def lose_node(self):
        """The keeper records nothing more."""
        self.keeper._is_tracking = False
        self.stop()

    def wait_until_surely_dead(self):
        """From now on, a change is later than any that the lost job could have made."""
        dead_at = (self.job / "changes.log").stat().st_mtime_ns + DEATH_MARGIN_NS
        clock = self.scratch / "clock"
        while clock.touch() or clock.stat().st_mtime_ns <= dead_at:
            subprocess.run(["sleep", "0.1"], check=True)

    def remove(self):
        """As `ckptorch rm` does. Returns the contents of the files that it leaves."""
        self.stop()
        kept = rescue(self.job)
        shutil.rmtree(self.job)
        return sorted(p.read_text() for p in kept.rglob("*") if p.is_file()) if kept else []

    def read(self, name):
        return (self.work / name).read_text()

    def _pids(self):
        if not self._shell:
            return []
        return [self._shell.pid, *(p.pid for p in psutil.Process(self._shell.pid).children())]
