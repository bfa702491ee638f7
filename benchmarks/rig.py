"""A real job that writes files in many ways, and the means to tell whether it ended right."""

import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptorch.record import events as e
from ckptorch.record.journal import Journal

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.jobs import User
from support.outage import Outage as Outage

PROGRAMS = Path(__file__).resolve().with_name("programs")
ENGINES = ("criu", "dmtcp")
PATIENCE_S = 240.0

_SCRIBE = [sys.executable, "-I", "-S", str(PROGRAMS / "scribe.py")]
SHARED = ("feed.txt", "notes.txt", "shared-held.log", "shared-reopened.log")
"""Others may write to these too, so they need not be as after a plain run."""
_NOT_OUTPUT = (".ckptorch", "job.yaml", "birth", "neighbour", *SHARED)


class Failure(Exception):
    """ckptorch broke its promise."""


class WrongOutput(Failure):
    pass


class Rig(User):
    """The job runs until `open_gate`, so it lasts as long as an experiment needs."""

    def __init__(self, root: Path, engine: str, **keys: Any) -> None:
        super().__init__(root)
        self.history: list[e.Event] = []
        self._gate = root / "gate"
        _provide_input(self.dir)
        self.write_job([*_SCRIBE, self._gate], engine=engine, **keys)
        self.journal = Journal(self.job_dir())

    def reread_journal(self) -> None:
        """After it was moved or tampered with."""
        self.journal = Journal(self.job_dir())
        self.history = self.journal.catch_up()

    def count(self, kind: type) -> int:
        self.history += self.journal.catch_up()
        return sum(isinstance(event, kind) for event in self.history)

    def until(self, condition: Callable[[], object], what: str, nap_s: float = 0.05) -> None:
        end = time.monotonic() + PATIENCE_S
        while not condition():
            if time.monotonic() > end:
                raise Failure(f"waited {PATIENCE_S:.0f} s for {what}")
            time.sleep(nap_s)

    def open_gate(self) -> None:
        self._gate.touch()

    def compare_with_plain_run(self) -> int:
        """Returns the number of steps that the job took."""
        steps = self.stdout().count("\n")
        plain = self.root / "plain"
        plain.mkdir()
        _provide_input(plain)
        printed = subprocess.check_output([*_SCRIBE, str(steps)], cwd=plain, text=True)
        expected = {**_contents(plain), "stdout": printed, "stderr": b""}
        errors = (self.job_dir() / "stderr").read_bytes()
        found = {**_contents(self.dir), "stdout": self.stdout(), "stderr": errors}
        if wrong := sorted(
            name for name in expected | found if expected.get(name) != found.get(name)
        ):
            raise WrongOutput(f"these differ from a plain run's: {', '.join(wrong)}")
        for name in SHARED[2:]:  # Lines may be repeated there, but none may be missing.
            own = (plain / name).read_bytes().splitlines()
            if not {*own} <= {*(self.dir / name).read_bytes().splitlines()}:
                raise WrongOutput(f"some of the job's lines are missing from {name}")
        return steps

    def clean_up(self) -> None:
        self.lose_node()
        if (self.job_dir() / "job.json").exists():
            shutil.rmtree(self.scratch(), ignore_errors=True)


def _provide_input(directory: Path) -> None:
    (directory / "given.bin").write_bytes(random.Random(0).randbytes(4096))
    (directory / "feed.txt").touch()


def _contents(directory: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    for path in directory.rglob("*"):
        name = path.relative_to(directory)
        if name.parts[0] in _NOT_OUTPUT:
            continue
        if path.is_symlink():
            found[str(name)] = os.readlink(path)
        else:
            found[str(name)] = (path.stat().st_mode, path.is_file() and path.read_bytes())
    return found
