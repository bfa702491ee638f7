"""files.log lists every path that the job changed, and originals.bin what was there before.

A checkpoint says nothing of paths that the job reached later, so a rollback takes them from here.
As nothing else knows them, each record is written twice.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from ckptorch.base.durable import RecordLog, open_private
from ckptorch.errors import DamagedError
from ckptorch.files.snapshot import Entry, Original

FORMAT = 1
_BLOCK = 1 << 20


class _Origin(Struct, frozen=True, omit_defaults=True):
    path: str
    entry: Entry | None
    is_glob: bool = False


class FileLog:
    def __init__(self, directory: Path) -> None:
        self._log: RecordLog[_Origin] = RecordLog(directory / "files.log", _Origin, FORMAT)
        self.path = self._log.path
        self._data = directory / "originals.bin"
        records = self._log.read_new()
        self.origins = {each.path: each.entry for each in records if not each.is_glob}
        self.globs = {each.path for each in records if each.is_glob}
        """All that these once matched was entered, so any further match has been created since."""

    def copy_to(self, directory: Path) -> None:
        for path in (self.path, self._data):
            if path.exists():
                shutil.copy(path, directory)

    def add(self, origins: Mapping[str, Entry | None]) -> None:
        if origins:
            self._log.append(*(_Origin(path, entry) for path, entry in origins.items()), twice=True)
            self.origins.update(origins)

    def add_globs(self, globs: Iterable[str]) -> None:
        if new := set(globs) - self.globs:
            self._log.append(*(_Origin(pattern, None, is_glob=True) for pattern in new), twice=True)
            self.globs |= new

    def keep_contents(self, path: str, entry: Entry) -> Entry:
        """Copy a file that the job is about to change."""
        digest = blake3()
        with open(path, "rb") as source, open(self._data, "ab", opener=open_private) as data:
            offset = data.tell()
            try:
                while block := source.read(_BLOCK):
                    digest.update(block)
                    data.write(block)
                data.flush()
                os.fdatasync(data.fileno())
            except OSError:
                os.ftruncate(data.fileno(), offset)
                raise
            size = data.tell() - offset
        return replace(entry, size=size, original=Original(offset, digest.hexdigest()))

    def contents(self, entry: Entry) -> Iterator[bytes]:
        """Raises `DamagedError` after the last block if they were not what was kept."""
        assert entry.original
        digest, remaining = blake3(), entry.size
        if remaining and self._data.exists():
            with self._data.open("rb") as data:
                data.seek(entry.original.offset)
                while block := data.read(min(remaining, _BLOCK)):
                    digest.update(block)
                    remaining -= len(block)
                    yield block
        if digest.hexdigest() != entry.original.digest:
            raise DamagedError(f"{self._data} is damaged after byte {entry.original.offset}.")
