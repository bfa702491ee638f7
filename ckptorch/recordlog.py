"""An append-only file of records, one a line. Damage spoils only the lines that it hits."""

import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from ckptorch import durable
from ckptorch.errors import DamagedError

R = TypeVar("R", bound=msgspec.Struct)


class RecordLog(Generic[R]):
    """Each line is a CRC-32 in hex, a space and JSON. One process at a time may append."""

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
                    records.append(durable.decode(body, self._kind, self._version, self.path))
        self.offset += sum(map(len, lines)) + len(lines)
        return records

    def append(self, *records: R, twice: bool = False) -> None:
        """`twice` is for records that may be read twice, and must outlive a damaged line."""
        bodies = [durable.encode(record, self._version) for record in records]
        lines = b"".join(b"%08x %s\n" % (zlib.crc32(body), body) for body in bodies)
        if twice:
            lines += b"\n" + lines  # An empty line, so that no one flipped bit joins the copies.
        with open(self.path, "a+b", opener=durable.open_private) as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                lines = b"\n" + lines  # End a torn line, so that it takes no other with it.
            file.write(lines)
            file.flush()
            os.fdatasync(file.fileno())
        if not size:
            durable.sync_directory(self.path.parent)
