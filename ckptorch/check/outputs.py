"""What one run of the program wrote."""

import fnmatch
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

from ckptorch.record.jobdir import JobDirectory

STDOUT, STDERR = "<stdout>", "<stderr>"

_HEAD_BYTES = 4 << 20
_ALL_HEADS_BYTES = 64 << 20

Stamp = tuple[int, int]
"""A file's size and time of modification."""


class Output(Struct, frozen=True):
    size: int
    head: bytes
    """The first bytes, or of a link, its target."""
    digest: str = ""
    """Of the whole, if the run reached its end."""


def stamps_below(directory: Path) -> Iterator[tuple[Path, Stamp]]:
    """For files and links."""
    for parent, directories, files in os.walk(directory):
        directories[:] = sorted(name for name in directories if name != "__pycache__")
        for path in (Path(parent, name) for name in (*sorted(files), *directories)):
            with suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield path, (status.st_size, status.st_mtime_ns)


class Outputs:
    """`written` gives the paths of the files that the run has changed so far."""

    def __init__(self, job: JobDirectory, written: Callable[[], Sequence[Path]]) -> None:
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
        found, room = {}, _ALL_HEADS_BYTES
        for name, path in self._paths().items():
            with suppress(OSError):  # The program has just removed it.
                found[name] = _read(path, min(room, _HEAD_BYTES), whole)
                room = max(room - len(found[name].head), 0)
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
