"""Reads pipes and files into a bounded pool of buffers, and hands their chunks to all cores."""

import errno
import fcntl
import os
import queue
import select
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from ckptorch.store.chunking import MAX_CHUNK, cut
from ckptorch.store.files import read_at
from ckptorch.store.parallel import BATCH_BYTES, thread_count

_SPARE_BUFFERS = 4
_PIPE_BYTES = 1 << 20
_HOLD_SECONDS = 0.02
# An idle stream has to deliver this much before it gets a buffer.
_TRICKLE_BYTES = 128 << 10


# Is given chunks that are valid only during the call, and returns their records.
Keep = Callable[[list[memoryview]], bytes]


class _Source(Protocol):
    ended: bool

    def wait(self) -> bytes:
        """Block until there is more to read. Returns what had to be read to know that."""

    def fill(self, space: memoryview) -> int:
        """Read into `space`, for a bounded time."""


class _Stream:
    """Never waits long with a buffer: the engine may be blocked on another stream that needs it."""

    def __init__(self, fd: int) -> None:
        self.ended = False
        self._fd = fd
        self._flowing = False
        self._widened = False
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def wait(self) -> bytes:
        data = bytearray()
        while not (self._flowing or self.ended) and len(data) < _TRICKLE_BYTES:
            piece = os.read(self._fd, _TRICKLE_BYTES - len(data))
            self.ended = not piece
            data += piece
        return bytes(data)

    def fill(self, space: memoryview) -> int:
        deadline = time.monotonic() + _HOLD_SECONDS
        filled = 0
        while filled < len(space) and not self.ended:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0 or not self._poll.poll(seconds_left * 1000):
                break
            count = os.readv(self._fd, [space[filled:]])
            self.ended = count == 0
            filled += count
        self._flowing = filled == len(space)
        # A user's pipe memory is limited, so only a stream that proves large gets a wide pipe.
        if filled and not self._widened:
            self._widened = True
            with suppress(OSError):
                if fcntl.fcntl(self._fd, fcntl.F_GETPIPE_SZ) < _PIPE_BYTES:
                    fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return filled


class _Range:
    def __init__(self, fd: int, start: int, end: int) -> None:
        self.ended = False
        self._fd, self._position, self._end = fd, start, end

    def wait(self) -> bytes:
        return b""

    def fill(self, space: memoryview) -> int:
        count = os.preadv(self._fd, [space[: self._end - self._position]], self._position)
        if count == 0:
            raise _shrunk(self._end)
        self._position += count
        self.ended = self._position == self._end
        return count


class Intake:
    def __init__(self) -> None:
        threads = thread_count()
        self._pool = ThreadPoolExecutor(threads, "ckptorch-intake")
        self._buffers: queue.LifoQueue[bytearray | None] = queue.LifoQueue()
        for _ in range(threads + _SPARE_BUFFERS):
            self._buffers.put(None)  # Allocated when first needed.

    def read_stream(self, fd: int, keep: Keep) -> bytes:
        return self._read(_Stream(fd), keep)

    def read_range(self, fd: int, start: int, end: int, keep: Keep) -> bytes:
        if end - start > MAX_CHUNK:
            return self._read(_Range(fd, start, end), keep)
        data = read_at(fd, end - start, start)
        if len(data) < end - start:
            raise _shrunk(end)
        return keep(cut(data, len(data), final=True))

    def close(self) -> None:
        """Wait for the chunks under way, and free the buffers."""
        self._pool.shutdown()
        with suppress(queue.Empty):
            while True:
                self._buffers.get_nowait()
        self._buffers.put(None)  # A late reader fails at the closed pool, and does not hang here.

    def _read(self, source: _Source, keep: Keep) -> bytes:
        records = bytearray()
        pending: deque[Future[bytes]] = deque()
        uncut = b""
        while not source.ended:
            uncut += source.wait()
            buffer = self._buffers.get() or bytearray(BATCH_BYTES)
            try:
                view = memoryview(buffer)
                view[: len(uncut)] = uncut
                size = len(uncut) + source.fill(view[len(uncut) :])
                chunks = cut(buffer, size, final=source.ended)
                uncut = bytes(view[sum(map(len, chunks)) : size])
                pending.append(self._pool.submit(self._keep_and_release, keep, chunks, buffer))
            except BaseException:
                self._buffers.put(buffer)
                raise
            while pending and (source.ended or pending[0].done()):
                records += pending.popleft().result()
        return bytes(records)

    def _keep_and_release(self, keep: Keep, chunks: list[memoryview], buffer: bytearray) -> bytes:
        try:
            return keep(chunks)
        finally:
            self._buffers.put(buffer)


def _shrunk(size: int) -> OSError:
    return OSError(errno.ENODATA, f"A file shrank below {size} bytes while it was being saved")
