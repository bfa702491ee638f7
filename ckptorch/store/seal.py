"""The trailer that ends every stored file: a length, a kind, a format version and a checksum.

Its layout is the same in all versions. The checksum covers the version, so a flipped bit is never
taken for a later format.
"""

import os
import struct
from pathlib import Path

from ckptorch.errors import DamagedError, FormatError
from ckptorch.store.blob import digest_of
from ckptorch.store.files import read_at

VERSION = 1
_FIELDS = struct.Struct("<Q8sI")
_DIGEST_BYTES = 32
TRAILER_BYTES = _FIELDS.size + _DIGEST_BYTES


def seal(payload: bytes, kind: bytes) -> bytes:
    covered = payload + _FIELDS.pack(len(payload), kind, VERSION)
    return covered + digest_of(covered)


def unseal(path: Path, kind: bytes) -> tuple[bytes, int]:
    """The sealed payload at the end of the file, and how many bytes precede it."""
    with open(path, "rb", buffering=0) as file:
        end = os.fstat(file.fileno()).st_size - TRAILER_BYTES
        trailer = read_at(file.fileno(), TRAILER_BYTES, max(end, 0))
        if len(trailer) < TRAILER_BYTES:
            raise DamagedError(f"{path} is truncated.")
        length, found_kind, version = _FIELDS.unpack_from(trailer)
        if found_kind != kind or length > end:
            raise DamagedError(f"{path} is truncated or its end is damaged.")
        payload = read_at(file.fileno(), length, end - length)
    if digest_of(payload + trailer[: _FIELDS.size]) != trailer[_FIELDS.size :]:
        raise DamagedError(f"{path} is damaged: it fails its checksum.")
    if version > VERSION:
        raise FormatError(
            f"{path} was written by a later version of ckptorch. Upgrade ckptorch to open it."
        )
    return payload, end - length
