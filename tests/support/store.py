"""Helpers for the tests of the store. A checkpoint's document here is just its list of blobs."""

import random
import tempfile
from pathlib import Path

import msgspec

from ckptorch.store import Blob

KIB = 1 << 10
MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def text(size, seed=0):
    """Compressible, but without repeated chunks."""
    return noise(size // 2, seed).hex().encode()


def add(writer, data, **options):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        return writer.add_file(file.fileno(), len(data), **options)


def commit(writer, number, *blobs):
    return writer.commit(number, msgspec.json.encode(blobs))


def save(store, number, *contents):
    with store.writer() as writer:
        return commit(writer, number, *(add(writer, data) for data in contents))


def blobs(store, number):
    return msgspec.json.decode(store.document(number), type=list[Blob])


def load(store, number):
    return [b"".join(store.stream(blob)) for blob in blobs(store, number)]


def pack_of(stored):
    (pack,) = (Path(name) for name in stored.new_files if name.endswith(".pack"))
    return pack


def flip(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 0x10
    path.write_bytes(data)


def disk_usage(directory):
    return sum(path.stat().st_size for path in directory.iterdir())
