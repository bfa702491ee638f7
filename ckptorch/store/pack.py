"""A pack is a file of chunks, compressed where that pays, and their index. It never changes."""

import os
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zstandard

from ckptorch.base.durable import sync_directory
from ckptorch.errors import DamagedError
from ckptorch.store.chunking import MIN_CHUNK, PAGE
from ckptorch.store.fileio import create_private, make_private_directory, write_at
from ckptorch.store.formats import read_payload, with_trailer

PACK = ".pack"
PARTIAL = ".partial"
SUSPECT = ".suspect"

_KIND = b"ckptPACK"
_INDEX_RECORD = struct.Struct("<32sII")
_SYNC_STEP = 16 << 20
# Staging costs a second copy, which only pays if the directory is much slower than a local disk.
_SLOW_BYTES_PER_SECOND = 200 << 20
_GRACE_SECONDS = 0.1

# Arrays of floats shrink by about a tenth, which is not worth the time at either end.
_WORTHWHILE_RATIO = 0.8
_SAMPLES = 4
_SAMPLE_BYTES = 1024


class Copy(NamedTuple):
    """Where a chunk is stored."""

    digest: bytes
    length: int
    pack: str
    offset: int
    stored_length: int


def read_index(path: Path) -> Iterator[Copy]:
    index, data_bytes = read_payload(path, _KIND)
    if sum(record[2] for record in _INDEX_RECORD.iter_unpack(index)) != data_bytes:
        raise DamagedError(f"{path} is damaged: its size does not match its index.")
    name, offset = path.name, 0
    for digest, length, stored_length in _INDEX_RECORD.iter_unpack(index):
        yield Copy(digest, length, name, offset, stored_length)
        offset += stored_length


class PackWriter:
    """Takes chunks from any thread, and syncs in the background. The first creates the file."""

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
        trailer = with_trailer(bytes(self._index), _KIND)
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
        """Remove the pack, finished or not. Garbage collection removes it if this fails."""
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


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def looks_compressible(chunk: memoryview) -> bool:
    """A guess from a few samples. Small chunks are always worth a try."""
    if len(chunk) < MIN_CHUNK:
        return True
    pages = len(chunk) // PAGE
    starts = (pages * (2 * part + 1) // (2 * _SAMPLES) * PAGE for part in range(_SAMPLES))
    sample = b"".join(chunk[start : start + _SAMPLE_BYTES] for start in starts)
    return len(compress(sample)) < len(sample)


def compress(chunk: bytes | memoryview) -> bytes | memoryview:
    """The form in which to store `chunk`. It is compressed exactly if it is shorter."""
    compressed = _contexts.compressor.compress(chunk)
    return compressed if len(compressed) <= len(chunk) * _WORTHWHILE_RATIO else chunk


def decompress(stored: bytes, length: int) -> bytes | None:
    """Undo `compress`, or return None if `stored` cannot be a chunk of this length."""
    if len(stored) == length:
        return stored
    try:
        # A damaged header could ask for any amount of memory.
        if zstandard.frame_content_size(stored) != length:
            return None
        return _contexts.decompressor.decompress(stored)
    except zstandard.ZstdError:
        return None
