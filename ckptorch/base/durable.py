"""Writes that survive a crash, and the versioned JSON that stored records are made of."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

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


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """After a crash, `path` holds all that was written or whatever it held before."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=open_private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)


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
        return json.loads(data)  # Only this reads NaN, and names that are not valid UTF-8.


R = TypeVar("R", bound=msgspec.Struct)


class RecordLog(Generic[R]):
    """A log that one process at a time appends to. A line is a CRC-32 in hex, a space and JSON."""

    def __init__(self, path: Path, kind: type[R] | Any, version: int, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self._kind = kind
        self._version = version

    def read_new(self) -> list[R]:
        """The whole, undamaged records added since the last call."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                *lines, _unfinished = file.read().split(b"\n")
        except FileNotFoundError:
            return []
        records: list[R] = []
        for line in lines:
            checksum, _, body = line.partition(b" ")
            if checksum == b"%08x" % zlib.crc32(body):
                with suppress(DamagedError):  # A kind of record that this version does not know.
                    records.append(decode(body, self._kind, self._version, self.path))
        self.offset += sum(map(len, lines)) + len(lines)
        return records

    def append(self, *records: R, twice: bool = False) -> None:
        """`twice` writes a second copy, for records that must survive a damaged line."""
        bodies = [encode(record, self._version) for record in records]
        lines = b"".join(b"%08x %s\n" % (zlib.crc32(body), body) for body in bodies)
        if twice:
            lines += b"\n" + lines  # An empty line, so one flipped bit cannot join the copies.
        with open(self.path, "a+b", opener=open_private) as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                lines = b"\n" + lines  # End a torn line, so that it spoils no new record.
            file.write(lines)
            file.flush()
            os.fdatasync(file.fileno())
        if not size:
            sync_directory(self.path.parent)
