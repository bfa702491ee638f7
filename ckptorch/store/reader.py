"""Every read of a chunk goes through here: it is verified, and damage is remembered."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptorch.base.durable import sync_directory
from ckptorch.errors import DamagedError
from ckptorch.store.blob import digest_of
from ckptorch.store.catalog import GONE, UNREADABLE, Catalog
from ckptorch.store.compression import expand
from ckptorch.store.files import create_private, read_at
from ckptorch.store.pack import SUSPECT, Copy


class LostChunkError(DamagedError):
    """No pack has a good copy of the chunk."""

    def __init__(self, digest: bytes) -> None:
        super().__init__(f"The chunk {digest.hex()} is lost.")
        self.digest = digest


class Packs:
    """The packs of one store, as seen by any number of threads."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._catalog: Catalog | None = None
        self._lock = threading.RLock()
        # Kept here as well, since a full or read-only disk takes no marker.
        self._suspects: set[str] = set()

    def catalog(self) -> Catalog:
        with self._lock:
            return self._catalog or self.reload()

    def reload(self) -> Catalog:
        """Read every index from disk again."""
        with self._lock:
            self._catalog = None
            catalog = Catalog(self.directory)
            while not catalog.is_current():  # Another process is compacting.
                catalog = Catalog(self.directory)
            for pack in self._suspects.intersection(catalog.packs) - catalog.suspects:
                self._mark(pack)
            catalog.suspects |= self._suspects
            self._catalog = catalog
            return catalog

    def newer_than(self, catalog: Catalog) -> Catalog | None:
        """A later catalog, if packs have come or gone since this one."""
        with self._lock:
            if self._catalog is not catalog:
                return self.catalog()
            return None if catalog.is_current() else self.reload()

    def suspect(self, pack: str) -> None:
        """Distrust the whole pack: damage rarely stops at the first chunk where it is noticed."""
        with self._lock:
            if pack not in self._suspects:
                self._suspects.add(pack)
                self.catalog().suspects.add(pack)
                self._mark(pack)

    @contextmanager
    def reader(self) -> Iterator["Reader"]:
        reader = Reader(self)
        try:
            yield reader
        finally:
            reader.close()

    def _mark(self, pack: str) -> None:
        with suppress(OSError):
            os.close(create_private((self.directory / pack).with_suffix(SUSPECT)))
            sync_directory(self.directory)


class Reader:
    """Reads chunks for one thread, and keeps their packs open meanwhile."""

    def __init__(self, packs: Packs) -> None:
        self._packs = packs
        self._open: dict[str, int] = {}

    def read(self, digest: bytes) -> bytes:
        data = self.find(digest)
        if data is None:
            self._packs.reload()  # An index that could not be read earlier may be back.
            data = self.find(digest)
        if data is None:
            raise LostChunkError(digest)
        return data

    def find(self, digest: bytes) -> bytes | None:
        """The chunk from any good copy, wherever garbage collection has moved it."""
        catalog: Catalog | None = self._packs.catalog()
        while catalog:
            for copy in catalog.copies(digest):
                if found := self._load(copy):
                    return found[1]
            catalog = self._packs.newer_than(catalog)
        return None

    def read_stored(self, copy: Copy) -> bytes | None:
        """This copy as it is stored, if it is good."""
        found = self._load(copy)
        return found[0] if found else None

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _load(self, copy: Copy) -> tuple[bytes, bytes] | None:
        try:
            if copy.pack not in self._open:
                self._open[copy.pack] = os.open(self._packs.directory / copy.pack, os.O_RDONLY)
            stored = read_at(self._open[copy.pack], copy.stored_length, copy.offset)
        except OSError as error:
            if error.errno in GONE:
                return None
            if error.errno not in UNREADABLE:
                raise
        else:
            data = expand(stored, copy.length)
            if data is not None and digest_of(data) == copy.digest:
                return stored, data
        self._packs.suspect(copy.pack)
        return None
