"""One run of the program: its plan, its result, and the outputs that it wrote."""

import fnmatch
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from blake3 import blake3
from msgspec import Struct

from ckptorch.record.events import Saved
from ckptorch.record.jobdir import JobDirectory
from ckptorch.spec.model import JobSpec

STDOUT, STDERR = "<stdout>", "<stderr>"

_HEAD_BYTES = 4 << 20
_ALL_HEADS_BYTES = 64 << 20

ListWritten = Callable[[], list[Path]]
Stamp = tuple[int, int]
"""A file's size and time of modification."""


class Output(Struct, frozen=True):
    size: int
    head: bytes
    """The first bytes of a file, or the target of a link."""
    digest: str = ""
    """The hash of the whole file, if the run reached its end."""


def stamps_below(directory: Path) -> Iterator[tuple[Path, Stamp]]:
    """Yield each file and link below the directory."""
    for parent, directories, files in os.walk(directory):
        directories[:] = sorted(name for name in directories if name != "__pycache__")
        for path in (Path(parent, name) for name in (*sorted(files), *directories)):
            with suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield path, (status.st_size, status.st_mtime_ns)


class Outputs:
    """Reads a run's stdout, stderr and files. `written` lists the files that it has changed."""

    def __init__(self, job: JobDirectory, written: ListWritten) -> None:
        self._streams = {STDOUT: job.stdout, STDERR: job.stderr}
        self._workdir = Path(os.path.realpath(job.spec.workdir))
        self._ignored = [os.path.normpath(each) for each in job.spec.checkpoint.ignore]
        self._written = written

    def stamps(self) -> dict[str, Stamp]:
        found = {}
        for name, path in self._paths().items():
            with suppress(OSError):
                status = path.lstat()
                found[name] = status.st_size, status.st_mtime_ns
        return found

    def read(self, *, whole: bool = False) -> dict[str, Output]:
        found, bytes_left = {}, _ALL_HEADS_BYTES
        for name, path in self._paths().items():
            with suppress(OSError):  # The program has just removed it.
                found[name] = _read(path, min(bytes_left, _HEAD_BYTES), whole)
                bytes_left = max(bytes_left - len(found[name].head), 0)
        return found

    def _paths(self) -> Mapping[str, Path]:
        paths = dict(self._streams)
        for path in self._written():
            name = path.relative_to(self._workdir) if path.is_relative_to(self._workdir) else path
            places = [str(place) for each in (name, path) for place in (each, *each.parents)]
            if not any(fnmatch.filter(places, pattern) for pattern in self._ignored):
                paths[str(name)] = path
        return paths


def _read(path: Path, limit: int, whole: bool) -> Output:
    if path.is_symlink():
        target = os.fsencode(os.readlink(path))
        return Output(len(target), target, blake3(target).hexdigest())
    with path.open("rb") as file:
        head = file.read(limit)
        if not whole:
            return Output(os.fstat(file.fileno()).st_size, head)
        digest = blake3(head)
        while block := file.read(1 << 20):
            digest.update(block)
        return Output(file.tell(), head, digest.hexdigest())


class RunPlan(Struct, frozen=True, kw_only=True):
    spec: JobSpec
    directory: str
    """An empty directory that takes all that the run writes."""
    writable: tuple[str, ...] | None
    """Directories besides the working directory. None means no sandbox: run in a copy of that."""
    network: bool = True
    engine: str | None = None
    """None for a plain run."""
    stops: int = 0
    slice_s: float = 0.0
    """How long the program runs before each stop."""
    stop_s: float = 0.0
    """How long each stop of a plain run lasts."""
    timeout_s: float
    """The longest that the program runs after its last stop."""
    save_every_s: float | None = None
    """How often the program is saved after its last stop."""
    goal_bytes: int | None = None
    """For a program that will not end in time: how much a plain run wrote."""


class Problem(Struct, frozen=True):
    kind: Literal["bad input", "no sandbox", "unsupported", "unavailable", "fails"]
    reason: str


class Run(Struct, kw_only=True):
    problem: Problem | None = None
    status: int | None = None
    """The exit status as a shell reports it, or None if the run was cut off."""
    run_s: float = 0.0
    elapsed_s: float = 0.0
    """Unlike `run_s`, this includes the stops."""
    outputs: dict[str, Output] = {}
    rewritten: set[str] = set()
    """Outputs that were seen to change other than by growing."""
    sizes_at_first_save: dict[str, int] = {}
    saves: list[Saved] = []
    restores_s: list[float] = []
    warnings: list[str] = []
