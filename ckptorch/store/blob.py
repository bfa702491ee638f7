"""A blob is a run of bytes, known by the list of its chunks."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from blake3 import blake3

CHUNK_RECORD = struct.Struct("<32sI")


class Blob(msgspec.Struct, frozen=True):
    size: int
    chunks: bytes  # Packed CHUNK_RECORDs: digest and length.


class Chunk(NamedTuple):
    digest: bytes
    length: int
    offset: int  # Within the blob.


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def chunks_of(records: bytes) -> Iterator[Chunk]:
    offset = 0
    for digest, length in CHUNK_RECORD.iter_unpack(records):
        yield Chunk(digest, length, offset)
        offset += length


def blob_of(records: bytes) -> Blob:
    return Blob(sum(length for _, length in CHUNK_RECORD.iter_unpack(records)), records)
