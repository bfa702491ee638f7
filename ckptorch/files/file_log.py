"""files.log lists every path that the job changed, and originals.bin what was there before.

A checkpoint says nothing of paths that the job reached later, so a rollback takes them from here.
As nothing else knows them, each record is written twice. A later record replaces an earlier one.
"""

import os
import shutil
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from ckptorch.base.durable import RecordLog, open_private
from ckptorch.errors import DamagedError
from ckptorch.files.snapshot import Entry, Original

FORMAT = 2
_BLOCK = 1 << 20


class _Origin(Struct, frozen=True, omit_defaults=True):
    path: str
    entry: Entry | None
    is_glob: bool = False
    edited: tuple[int, int] | None = None
    """Makes this the record of an `Edit`, with its two times."""


class Edit(Struct, frozen=True):
    """What somebody else made of a path after a checkpoint, before the job changed it again.

    A rollback to that checkpoint goes back to this instead. Times are those of changes.log.
    """

    entry: Entry | None
    checkpoint_at: int
    at: int


class FileLog:
    def __init__(self, directory: Path) -> None:
        self._log: RecordLog[_Origin] = RecordLog(directory / "files.log", _Origin, FORMAT)
        self.path = self._log.path
        self._data = directory / "originals.bin"
        records = self._log.read_new()
        self.origins = {r.path: r.entry for r in records if not (r.is_glob or r.edited)}
        self.edits = {each.path: Edit(each.entry, *each.edited) for each in records if each.edited}
        self.globs = {each.path for each in records if each.is_glob}
        """All that these once matched was entered, so any further match has been created since."""

    @classmethod
    def verify(cls, directory: Path, saved: Collection[str]) -> None:
        """Read the first contents of all paths but the `saved` ones. Safe beside a running job."""
        log = cls(directory)
        for path, origin in log.origins.items():
            try:
                if origin and origin.original and path not in saved:
                    deque(log.contents(origin), maxlen=0)
            except DamagedError:
                if cls(directory).origins[path] == origin:  # Otherwise they have just been moved.
                    raise

    def copy_to(self, directory: Path) -> None:
        for path in (self.path, self._data):
            if path.exists():
                shutil.copy(path, directory)

    def add(self, origins: Mapping[str, Entry | None]) -> None:
        if origins:
            self._log.append(*(_Origin(path, entry) for path, entry in origins.items()), twice=True)
            self.origins.update(origins)

    def add_edits(self, edits: Mapping[str, Edit]) -> None:
        records = [
            _Origin(path, edit.entry, edited=(edit.checkpoint_at, edit.at))
            for path, edit in edits.items()
        ]
        if records:
            self._log.append(*records, twice=True)
            self.edits.update(edits)

    def has_contents(self) -> bool:
        return self._data.exists() and self._data.stat().st_size > 0

    def drop_contents(self, saved_by_all: Collection[str], checkpoints_at: Collection[int]) -> None:
        """Free the first contents of paths that every kept checkpoint has, and the edits that
        belong to no such checkpoint. It may be killed at any point."""
        self.add(
            {
                path: Entry("unsaved")
                for path, entry in self.origins.items()
                if entry and entry.original and path in saved_by_all
            }
        )
        self.add_edits(
            {
                path: Edit(None, -1, edit.at)
                for path, edit in self.edits.items()
                if edit.entry and edit.checkpoint_at not in checkpoints_at
            }
        )
        self._compact()

    def _compact(self) -> None:
        """Move what is still needed to the front, once it fits there without overwriting itself."""
        entries = [*self.origins.values(), *(edit.entry for edit in self.edits.values())]
        sizes = {e.original.offset: e.size for e in entries if e and e.original and e.size}
        if sizes and min(sizes) < sum(sizes.values()):
            return
        places = {}
        with self._data.open("r+b") as data:
            for offset, size in sorted(sizes.items()):
                places[offset] = data.tell()
                for start in range(offset, offset + size, _BLOCK):
                    data.write(os.pread(data.fileno(), min(_BLOCK, offset + size - start), start))
            data.flush()
            os.fdatasync(data.fileno())

            def moved(entry: Entry | None) -> Entry | None:
                if entry and entry.original and entry.size:
                    place = replace(entry.original, offset=places[entry.original.offset])
                    return replace(entry, original=place)
                return None

            self.add({path: new for path, old in self.origins.items() if (new := moved(old))})
            edits = ((path, edit, moved(edit.entry)) for path, edit in self.edits.items())
            self.add_edits({path: replace(edit, entry=new) for path, edit, new in edits if new})
            data.truncate()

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
