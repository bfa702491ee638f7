"""Reads and writes that do all that was asked, and batches that spread such work over the cores.

Threads are enough for that, because hashing, zstd and I/O release the GIL.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Protocol, TypeVar

from ckptorch.base import host
from ckptorch.base.durable import sync_directory

BATCH_BYTES = 2 << 20
# Each thread holds a batch, and more threads would only queue for the GIL.
_MAX_THREADS = 16


def make_private_directory(path: Path) -> None:
    """Create `path` and its missing parents, durably and for their owner only."""
    if not path.is_dir():
        make_private_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_directory(path.parent)


def create_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def list_directory(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def read_at(fd: int, size: int, offset: int) -> bytes:
    """`size` bytes, or fewer only at the end of the file."""
    data = os.pread(fd, size, offset)
    while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


class _HasLength(Protocol):
    @property
    def length(self) -> int: ...


Item = TypeVar("Item", bound=_HasLength)
Result = TypeVar("Result")


def thread_count() -> int:
    return min(host.usable_cores(), _MAX_THREADS)


def map_batches(
    work: Callable[[list[Item]], Result], items: Iterable[Item], share: float = 1.0
) -> Generator[Result, None, None]:
    """The results of `work` on each batch, in order. No work outlives the generator.

    Callers that run side by side each take a `share` of the cores, and so of the memory.
    """
    threads = round(share * thread_count())
    if threads < 2 and share < 1:
        yield from (work([item]) for item in items)
        return
    batches = _batches(items)
    first = list(islice(batches, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, "ckptorch-store") as pool:
        for batch in chain(first, batches):
            pending.append(pool.submit(work, batch))
            if len(pending) > threads + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def run_batches(work: Callable[[list[Item]], None], items: Iterable[Item]) -> None:
    for _ in map_batches(work, items):
        pass


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += item.length
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
