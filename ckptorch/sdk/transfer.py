"""For a scheduler whose nodes may see none of the submit host's files, and for engines there.

The scheduler sends a few files to the node, and gives access to the submit host's files from
there. ckptorch does the rest. See docs/internals/backends.md.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Protocol, runtime_checkable

from ckptorch.sdk.scheduler import Submission
from ckptorch.spec.model import JobSpec

__all__ = [
    "TransferScheduler", "Transfer", "PackedSubmission", "RemoteFiles", "EXIT_UNFIT",
    "UPLOAD_TIME_FILE", "PortableEngine",
]  # fmt: skip

EXIT_UNFIT = 69
"""The exit status on a node that cannot run ckptorch itself, though another node might."""

UPLOAD_TIME_FILE = ".ckptorch-upload-seconds"
"""Appears beside the files that were sent. `Allocation.outlook` reports that much less time."""


@dataclass(frozen=True)
class Transfer:
    """Glob patterns, from the keys `inputs` and `outputs` in the scheduler's job-file section."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PackedSubmission(Submission):
    """What `submit` and `describe` receive for a job whose files are transferred."""

    files: tuple[Path, ...]
    """They lie in `directory`/SCHEDULER. Each allocation needs them in a new directory."""
    script: str
    """Shell code to run there in place of `command`. It passes on SIGTERM, SIGINT and SIGUSR2."""


class RemoteFiles(Protocol):
    """The submit host's files, as a node reaches them. Two threads may call it at once.

    Methods raise `OSError` as those of `os` do, and `ConnectionError` if trying again may help.
    """

    def listdir(self, path: PurePath) -> list[str]: ...
    def stat(self, path: PurePath) -> os.stat_result: ...
    def read(self, path: PurePath) -> Iterator[bytes]: ...
    def append(self, path: PurePath, blocks: Iterable[bytes], *, sync: bool = True) -> None: ...
    def truncate(self, path: PurePath, length: int, /) -> object: ...
    def mkdir(self, path: PurePath, mode: int, /) -> object: ...
    def chmod(self, path: PurePath, mode: int, /) -> object: ...
    def link(self, source: PurePath, path: PurePath, /) -> object: ...
    def symlink(self, target: str, path: PurePath, /) -> object: ...
    def unlink(self, path: PurePath, /) -> object: ...

    def replace(self, path: PurePath, blocks: Iterable[bytes], *, sync: bool = True) -> None:
        """Whenever the connection drops, `path` holds all of `blocks` or what it held before."""

    def touch(self, path: PurePath) -> None:
        """Set the modification time of a small file by the submit host's clock, not the node's."""


@runtime_checkable
class TransferScheduler(Protocol):
    """What a `Scheduler` may also do."""

    def transfer(self, spec: JobSpec) -> Transfer | None:
        """What to transfer for this job, or None if it is to use a shared file system."""

    def connect(self) -> RemoteFiles:
        """Called on the node. The job's earlier allocations must have lost their access by now."""


@runtime_checkable
class PortableEngine(Protocol):
    """What an `Engine` may also do."""

    def portable_directory(self) -> Path | None:
        """A self-contained directory of programs, which is sent to the node and put on its PATH."""
