"""Moves an engine's image into the store and out again."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ckptorch import host
from ckptorch.files.paths import remove_tree
from ckptorch.store import Blob, Store, Writer

_LARGE = 8 << 20


class StoredImage:
    """The `ImageWriter` that engines are given."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._blobs: dict[str, Blob] = {}
        self._failure: Exception | None = None

    def add_stream(self, name: str, descriptor: int) -> None:
        try:
            self._blobs[name] = self._writer.add_stream(descriptor)
        except Exception as error:
            # DMTCP kills the job if a write fails, so let it finish into nothing.
            self._failure = error
            while os.read(descriptor, 1 << 20):
                pass

    def add_directory(self, directory: Path) -> None:
        for path in filter(Path.is_file, directory.rglob("*")):
            with path.open("rb", buffering=0) as file:
                blob = self._writer.add_file(file.fileno(), path.stat().st_size)
            self._blobs[str(path.relative_to(directory))] = blob

    def blobs(self) -> dict[str, Blob]:
        """Raises what went wrong with a stream."""
        if self._failure:
            raise self._failure
        return self._blobs


@contextmanager
def unpacked(
    store: Store, image: Mapping[str, Blob], directory: Path, spare: Path
) -> Iterator[None]:
    """Fill `directory`, verifying every byte, and empty it afterwards.

    Large files go to `spare`, behind links, if they would fill its disk or the job's memory.
    """
    size = sum(blob.size for blob in image.values())
    room = host.free_bytes(directory)
    if host.is_memory_backed(directory):
        room = min(room, host.memory_headroom() - size)
    remove_tree(spare)
    try:
        for number, (name, blob) in enumerate(image.items()):
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if blob.size > _LARGE and size * 1.25 > room:
                spare.mkdir(mode=0o700, exist_ok=True)
                path.symlink_to(spare / str(number))
                path = spare / str(number)
            store.extract(blob, path)
        yield
    finally:
        remove_tree(spare)
        empty_directory(directory)


def empty_directory(directory: Path) -> None:
    for path in directory.iterdir():
        remove_tree(path) if path.is_dir() else path.unlink()
