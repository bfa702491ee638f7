"""A pack is a file of chunks, end to end, followed by their sealed index. It never changes."""

import os
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptorch.base.durable import sync_directory
from ckptorch.errors import DamagedError
from ckptorch.store.files import create_private, make_private_directory, write_at
from ckptorch.store.seal import seal, unseal

PACK = ".pack"
PARTIAL = ".partial"
SUSPECT = ".suspect"

_KIND = b"ckptPACK"
_INDEX_RECORD = struct.Struct("<32sII")
_SYNC_STEP = 16 << 20
# Staging costs a second copy, which only pays if the directory is much slower than a local disk.
_SLOW_BYTES_PER_SECOND = 200 << 20
_GRACE_SECONDS = 0.1


class Copy(NamedTuple):
    """Where a chunk is stored."""

    digest: bytes
    length: int
    pack: str
    offset: int
    stored_length: int


def read_index(path: Path) -> Iterator[Copy]:
    index, data_bytes = unseal(path, _KIND)
    if sum(record[2] for record in _INDEX_RECORD.iter_unpack(index)) != data_bytes:
        raise DamagedError(f"{path} is damaged: its size does not match its index.")
    name, offset = path.name, 0
    for digest, length, stored_length in _INDEX_RECORD.iter_unpack(index):
        yield Copy(digest, length, name, offset, stored_length)
        offset += stored_length


class PackWriter:
    """Appends from any thread, and syncs behind them. The file is created by the first chunk."""

    def __init__(self, directory: Path, dirty_limit: int) -> None:
        self.path = directory / (os.urandom(8).hex() + PACK)
        self.size = 0
        self._dirty_limit = dirty_limit
        self._fd: int | None = None
        self._index = bytearray()
        self._lock = threading.Lock()
        self._syncer = ThreadPoolExecutor(1, "ckptorch-sync")
        self._sync: Future[None] | None = None
        self._synced = 0
        self._write_seconds = 0.0

    @property
    def is_slow(self) -> bool:
        """Whether writes have been slow so far, or the next would wait for the disk."""
        allowed_seconds = _GRACE_SECONDS + self.size / _SLOW_BYTES_PER_SECOND
        backlog = self.size - self._synced
        return self._write_seconds > allowed_seconds or backlog > self._dirty_limit // 2

    def append(self, digest: bytes, length: int, stored: bytes | memoryview) -> None:
        # The kernel serialises writes to one file anyway, and spins while it does.
        with self._lock:
            if self._fd is None:
                make_private_directory(self.path.parent)
                self._fd = create_private(self.path.with_suffix(PARTIAL))
            started = time.monotonic()
            write_at(self._fd, stored, self.size)
            self._write_seconds += time.monotonic() - started
            self.size += len(stored)
            self._index += _INDEX_RECORD.pack(digest, length, len(stored))
            self._write_back(self._fd)

    def finish(self) -> bool:
        """Make the pack durable under its name. False if there was nothing to store."""
        if self._fd is None:
            return False
        trailer = seal(bytes(self._index), _KIND)
        write_at(self._fd, trailer, self.size)
        self.size += len(trailer)
        if self._sync:
            self._sync.result()
        os.fsync(self._fd)
        self._close()
        os.rename(self.path.with_suffix(PARTIAL), self.path)
        sync_directory(self.path.parent)
        return True

    def discard(self) -> None:
        """Remove the pack, finished or not. What cannot be removed now is garbage for later."""
        with suppress(OSError):
            self._close()
        for path in (self.path.with_suffix(PARTIAL), self.path):
            with suppress(OSError):
                path.unlink()

    def _write_back(self, fd: int) -> None:
        """Keep the disk busy, and the dirty pages that count against the cgroup bounded."""
        if self._sync and (self._sync.done() or self.size - self._synced > self._dirty_limit):
            self._sync.result()  # The kernel reports a failed write-back only once.
            self._sync = None
        if not self._sync and self.size - self._synced >= min(_SYNC_STEP, self._dirty_limit // 4):
            self._sync = self._syncer.submit(self._sync_up_to, fd, self.size)

    def _sync_up_to(self, fd: int, size: int) -> None:
        os.fdatasync(fd)
        self._synced = size

    def _close(self) -> None:
        self._syncer.shutdown()
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def dirty_limit(headroom: int) -> int:
    """How much of one file may wait in the page cache for its disk."""
    return max(headroom // 4, 4 << 20)
