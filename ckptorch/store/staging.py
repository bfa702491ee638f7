"""Holds raw chunks from the job's pause until the commit: in memory, then on node-local disk."""

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from ckptorch.base import host
from ckptorch.errors import DamagedError
from ckptorch.store.blob import digest_of
from ckptorch.store.files import make_private_directory, read_at, write_at
from ckptorch.store.pack import dirty_limit

_MEMORY_BYTES = 16 << 20


class Staged(NamedTuple):
    digest: bytes
    length: int
    compressible: bool
    source: bytes | int  # The chunk itself, or its offset in the staging file.


class Staging:
    """Takes a small share of the memory and disk that are free, since the job needs them too."""

    def __init__(self, directory: Path | None, store_directory: Path, headroom: int) -> None:
        self.chunks: list[Staged] = []
        self.is_other_device = False
        self._directory = directory
        self._memory_room = min(_MEMORY_BYTES, headroom // 8)
        self._dirty_limit = dirty_limit(headroom)
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._file_limit = self._file_size = self._synced = 0
        if directory:
            with suppress(OSError):  # Staging only saves time, so a checkpoint can do without.
                self._open(directory, store_directory, headroom)

    def put(self, digest: bytes, chunk: memoryview, compressible: bool) -> bool:
        """Keep a copy of the chunk, if there is safe room for it."""
        with self._lock:
            if len(chunk) <= self._memory_room:
                self._memory_room -= len(chunk)
                self.chunks.append(Staged(digest, len(chunk), compressible, bytes(chunk)))
                return True
            if not self._file or self._file_size + len(chunk) > self._file_limit:
                return False
            try:
                write_at(self._file.fileno(), chunk, self._file_size)
                if self._file_size - self._synced > self._dirty_limit:
                    os.fdatasync(self._file.fileno())
                    self._synced = self._file_size
            except OSError:
                self._file_limit = 0
                return False
            self.chunks.append(Staged(digest, len(chunk), compressible, self._file_size))
            self._file_size += len(chunk)
            return True

    def get(self, staged: Staged) -> bytes:
        if isinstance(staged.source, bytes):
            return staged.source
        assert self._file
        chunk = read_at(self._file.fileno(), staged.length, staged.source)
        if digest_of(chunk) != staged.digest:
            raise DamagedError(f"Data staged in {self._directory} was damaged. Check that disk.")
        return chunk

    def close(self) -> None:
        self.chunks = []
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _open(self, directory: Path, store_directory: Path, headroom: int) -> None:
        make_private_directory(directory)
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        room = host.free_bytes(directory)
        self._file_limit = (min(room, headroom) if host.is_memory_backed(directory) else room) // 4
        existing = next(p for p in (store_directory, *store_directory.parents) if p.exists())
        self.is_other_device = directory.stat().st_dev != existing.stat().st_dev
