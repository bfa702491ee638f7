"""Which pack holds which chunk: a snapshot of the packs' own indexes."""

import errno
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ckptorch.errors import DamagedError
from ckptorch.store.files import list_directory
from ckptorch.store.pack import PACK, SUSPECT, Copy, read_index

# On NFS, a file that another node has removed is stale and not absent.
GONE = (errno.ENOENT, errno.ESTALE)
# What a failing disk, or a file system with checksums of its own, says about lost data.
UNREADABLE = (errno.EIO, errno.EBADMSG, errno.EUCLEAN)

_ROW = struct.Struct("<32sIIQI")


class Catalog:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.packs: list[str] = []
        self.unreadable: dict[str, str] = {}  # For each pack without a usable index, why.
        # Packed rows, bucketed by the start of the digest, take a quarter of a dict's memory.
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)
        names = list_directory(directory)
        self._listed = _packs_among(names)
        self.suspects = {n.removesuffix(SUSPECT) + PACK for n in names if n.endswith(SUSPECT)}
        for name in self._listed:
            self._load(name)

    def is_current(self) -> bool:
        return _packs_among(list_directory(self.directory)) == self._listed

    def copies(self, digest: bytes) -> list[Copy]:
        """Every stored copy of a chunk, those in suspect packs last."""
        bucket = self._buckets.get(_bucket_of(digest), b"")
        copies = []
        position = bucket.find(digest)
        while position >= 0:
            if position % _ROW.size == 0:
                copies.append(self._copy(*_ROW.unpack_from(bucket, position)))
            position = bucket.find(digest, position + 1)
        return sorted(copies, key=lambda copy: copy.pack in self.suspects)

    def trusted_pack(self, digest: bytes) -> str | None:
        """A pack with this chunk on which a new checkpoint may build."""
        copies = self.copies(digest)
        return copies[0].pack if copies and copies[0].pack not in self.suspects else None

    def __iter__(self) -> Iterator[Copy]:
        for bucket in self._buckets.values():
            for row in _ROW.iter_unpack(bucket):
                yield self._copy(*row)

    def _copy(self, digest: bytes, length: int, pack: int, offset: int, stored: int) -> Copy:
        return Copy(digest, length, self.packs[pack], offset, stored)

    def _load(self, name: str) -> None:
        path, number = self.directory / name, len(self.packs)
        try:
            for digest, length, _, offset, stored in read_index(path):
                row = _ROW.pack(digest, length, number, offset, stored)
                self._buckets[_bucket_of(digest)] += row
        except DamagedError as error:
            self.unreadable[name] = str(error)
        except OSError as error:
            if error.errno in UNREADABLE:
                self.unreadable[name] = f"{path} cannot be read: {error.strerror}."
            elif error.errno not in GONE:
                raise
        else:
            self.packs.append(name)


def _bucket_of(digest: bytes) -> int:
    return digest[0] << 4 | digest[1] >> 4


def _packs_among(names: list[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(PACK))
