"""Writes that survive a crash, and the versioned JSON that stored records are made of."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckptorch.errors import DamagedError, FormatError

T = TypeVar("T")


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`: new files are for their owner only."""
    return os.open(path, flags, 0o600)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash, `path` holds all of `data` or whatever it held before."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=open_private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def encode(record: msgspec.Struct, version: int) -> bytes:
    # The standard encoder, unlike msgspec's, carries file names that are not valid UTF-8.
    fields = {"format": version, **msgspec.to_builtins(record)}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode(data: bytes, kind: type[T], version: int, source: object) -> T:
    """Read what `encode` wrote, in format `version` or an earlier one."""
    try:
        fields = _parse(data)
        if fields["format"] > version:
            raise FormatError(
                f"{source} was written by a later version of ckptorch. Upgrade ckptorch to open it."
            )
        record: T = msgspec.convert(fields, kind, str_keys=True)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DamagedError(f"{source} is damaged: {error}") from error
    return record


def _parse(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)  # Faster, which `status` of many jobs needs.
    except msgspec.DecodeError:
        return json.loads(data)  # It alone reads NaN, and names that are not valid UTF-8.
