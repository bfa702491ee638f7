"""Saves the job's files while it is frozen, reading as little as is safe."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base import host
from ckptorch.base.open_files import Holdings
from ckptorch.base.paths import PathMap
from ckptorch.errors import CkptorchError
from ckptorch.files.entry import Entry, describe, status_of
from ckptorch.store import Blob, Store, Writer

Files = dict[str, Entry | None]

# A file this large that has grown is taken for append-only while the job is frozen, and checked
# once it runs again.
APPEND_ONLY_FROM = 16 << 20

# Some file systems keep whole seconds, so a second change may leave the timestamps as they were.
_SETTLED_NS = 2 * 10**9


class RewrittenError(CkptorchError):
    """A file that was taken for append-only was not. The next save reads it whole."""


def status_reader(paths: PathMap) -> Callable[[str], os.stat_result | None]:
    """Like `status_of`, but sees nothing where a directory on the way is now a link."""
    is_real = functools.cache(lambda directory: paths.resolve(directory) == directory)
    return lambda path: status_of(paths.outside(path)) if is_real(os.path.dirname(path)) else None


class Snapshot:
    """One checkpoint's files. `rewritten` collects the paths that are not append-only."""

    def __init__(self, paths: PathMap, previous: Files, rewritten: set[str]) -> None:
        self.files: Files = {}
        self._paths = paths
        self._previous = previous
        self._rewritten = rewritten
        self._assumed: list[tuple[str, int, Blob]] = []
        self._descriptors = ExitStack()
        self._in_memory: dict[int, bool] = {}

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self._descriptors.close()

    def capture(
        self,
        writer: Writer,
        paths: Iterable[str],
        origins: Mapping[str, Entry | None],
        holdings: Holdings,
    ) -> None:
        read_status = status_reader(self._paths)
        for path in paths:
            entry = None
            if status := read_status(path):
                entry, origin = describe(self._paths.outside(path), status), origins.get(path)
                if origin and origin.kind == "unsaved" and origin.looks_like(entry):
                    entry = origin
                elif entry.kind == "file":
                    blob = self._store(writer, path, status, holdings)
                    stamp = None if path in holdings.mapped else self._stamp(path, status)
                    held = path in holdings.written
                    entry = replace(entry, size=blob.size, blob=blob, stamp=stamp, held=held)
            self.files[path] = entry

    def confirm(self, store: Store) -> None:
        """Check what `capture` assumed. The job may be running."""
        wrong = {
            path for path, descriptor, start in self._assumed
            if store.matching_prefix(start, descriptor) < start.size
        }  # fmt: skip
        if wrong:
            self._rewritten |= wrong
            raise RewrittenError(f"{min(wrong)} was changed in place, not only appended to.")

    def _store(self, writer: Writer, path: str, status: os.stat_result, holdings: Holdings) -> Blob:
        before = self._previous.get(path)
        earlier = before.blob if before else None
        if before and earlier and path not in holdings.mapped:
            if before.is_proven_by(status) and writer.reuse(earlier):
                return earlier
            grown = APPEND_ONLY_FROM <= earlier.size < status.st_size
            if grown and path not in holdings.random_access and path not in self._rewritten:
                descriptor = os.open(self._paths.outside(path), os.O_RDONLY)
                self._descriptors.callback(os.close, descriptor)
                self._assumed.append((path, descriptor, earlier))
                return writer.add_file(descriptor, status.st_size, extends=earlier)
        with open(self._paths.outside(path), "rb", buffering=0) as file:
            return writer.add_file(file.fileno(), status.st_size)

    def _stamp(self, path: str, status: os.stat_result) -> tuple[int, int] | None:
        if status.st_dev not in self._in_memory:
            self._in_memory[status.st_dev] = host.is_memory_backed(Path(self._paths.outside(path)))
        # On tmpfs, writes through a mapping never show in the timestamps.
        if self._in_memory[status.st_dev] or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return None
        return status.st_ino, status.st_ctime_ns
