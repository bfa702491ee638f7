"""The stored form of blobs and manifests, and the trailer that ends every stored file."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import zstandard
from blake3 import blake3

from ckptorch.errors import DamagedError, FormatError
from ckptorch.store.fileio import list_directory, read_at

CHUNK_RECORD = struct.Struct("<32sI")

VERSION = 1
# The trailer has the same layout in every version.
_TRAILER_FIELDS = struct.Struct("<Q8sI")
TRAILER_BYTES = _TRAILER_FIELDS.size + 32  # The fields, and then their digest.

_MANIFEST_KIND = b"ckptMANI"
_MANIFEST_NAME = re.compile(r"([0-9]+)\.manifest")


class Blob(msgspec.Struct, frozen=True):
    """The contents of an image or file, as the list of its chunks."""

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


def with_trailer(payload: bytes, kind: bytes) -> bytes:
    """The checksum covers the version, so a flipped bit is never taken for a later format."""
    covered = payload + _TRAILER_FIELDS.pack(len(payload), kind, VERSION)
    return covered + digest_of(covered)


def read_payload(path: Path, kind: bytes) -> tuple[bytes, int]:
    """The verified payload at the end of the file, and how many bytes precede it."""
    with open(path, "rb", buffering=0) as file:
        end = os.fstat(file.fileno()).st_size - TRAILER_BYTES
        trailer = read_at(file.fileno(), TRAILER_BYTES, max(end, 0))
        if len(trailer) < TRAILER_BYTES:
            raise DamagedError(f"{path} is truncated.")
        length, found_kind, version = _TRAILER_FIELDS.unpack_from(trailer)
        if found_kind != kind or length > end:
            raise DamagedError(f"{path} is truncated or its end is damaged.")
        payload = read_at(file.fileno(), length, end - length)
    if digest_of(payload + trailer[: _TRAILER_FIELDS.size]) != trailer[_TRAILER_FIELDS.size :]:
        raise DamagedError(f"{path} is damaged: it fails its checksum.")
    if version > VERSION:
        raise FormatError(
            f"{path} was written by a later version of ckptorch. Upgrade ckptorch to open it."
        )
    return payload, end - length


class Manifest(msgspec.Struct, frozen=True):
    """A checkpoint exists once its manifest does."""

    document: bytes
    chunks: bytes  # As in a blob, each chunk once.
    new_packs: list[str]
    # Where the other chunks lay at the commit. Garbage collection moves chunks, so this only
    # serves to name a pack that has gone missing.
    reused_packs: list[str]


def manifest_path(directory: Path, number: int) -> Path:
    return directory / f"{number:08d}.manifest"


def manifest_numbers(directory: Path) -> list[int]:
    matches = map(_MANIFEST_NAME.fullmatch, list_directory(directory))
    return sorted(int(match[1]) for match in matches if match)


def encode_manifest(manifest: Manifest) -> bytes:
    return with_trailer(zstandard.compress(msgspec.msgpack.encode(manifest), 1), _MANIFEST_KIND)


def read_manifest(directory: Path, number: int) -> Manifest:
    path = manifest_path(directory, number)
    try:
        payload, _ = read_payload(path, _MANIFEST_KIND)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    return msgspec.msgpack.decode(zstandard.decompress(payload), type=Manifest)
