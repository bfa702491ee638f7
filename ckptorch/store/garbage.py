"""Frees what no checkpoint needs. A pack is deleted only once its live chunks are safely copied."""

import errno
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from ckptorch.base import host
from ckptorch.errors import DamagedError
from ckptorch.store.fileio import list_directory, map_batches
from ckptorch.store.formats import chunks_of, manifest_numbers, read_manifest
from ckptorch.store.pack import PACK, PARTIAL, SUSPECT, Copy, PackWriter, dirty_limit
from ckptorch.store.reader import Catalog, Packs, Reader

MAX_DEAD_SHARE = 1 / 3
MAX_INHERITED_PACKS = 8  # Packs that outlive the checkpoint which wrote them.


class _Usage:
    """Which checkpoints use what. A damaged manifest uses nothing: it can never be restored."""

    def __init__(self, directory: Path) -> None:
        self.oldest_user: dict[bytes, int] = {}  # The oldest checkpoint that needs each chunk.
        self.written_by: dict[str, int] = {}  # The kept checkpoint that wrote each pack.
        self.numbers = manifest_numbers(directory)
        for number in self.numbers:
            with suppress(DamagedError):
                manifest = read_manifest(directory, number)
                self.written_by.update(dict.fromkeys(manifest.new_packs, number))
                for chunk in chunks_of(manifest.chunks):
                    self.oldest_user.setdefault(chunk.digest, number)

    def is_too_new(self, copy: Copy) -> bool:
        """Whether relying on this copy would tie a checkpoint to the files of a later one."""
        return self.written_by.get(copy.pack, -1) > self.oldest_user[copy.digest]


def collect_garbage(packs: Packs) -> None:
    directory = packs.directory
    usage = _Usage(directory)
    catalog = packs.reload()
    if usage.numbers != manifest_numbers(directory):
        return  # The store was not mounted for a moment, so its packs only seem to be unused.
    stored: Counter[str] = Counter()
    live: Counter[str] = Counter()
    for copy in catalog:
        stored[copy.pack] += copy.stored_length
        if copy.digest in usage.oldest_user:
            live[copy.pack] += copy.stored_length

    # Deleting comes first, because compacting needs room.
    _delete(directory, {pack for pack in catalog.packs if not live[pack]})
    inherited = sorted(live.keys() - usage.written_by.keys(), key=live.__getitem__)
    retiring = {p for p in inherited if stored[p] - live[p] > stored[p] * MAX_DEAD_SHARE}
    if len(inherited) > MAX_INHERITED_PACKS:
        retiring.update(inherited[: -MAX_INHERITED_PACKS // 2])
    retiring |= catalog.suspects & live.keys()
    if retiring:
        _delete(directory, _Compaction(packs, catalog, usage, retiring).run())
    # A pack without an index may yet be repaired by hand, so it stays while anything is missing.
    if catalog.unreadable and all(map(catalog.trusted_pack, usage.oldest_user)):
        _delete(directory, set(catalog.unreadable))


class _Compaction:
    """Moves the live chunks of the retiring packs into one new pack, verifying each."""

    def __init__(self, packs: Packs, catalog: Catalog, usage: _Usage, retiring: set[str]) -> None:
        self._packs, self._catalog, self._usage, self._retiring = packs, catalog, usage, retiring
        self._target = PackWriter(packs.directory, dirty_limit(host.memory_headroom()))

    def run(self) -> set[str]:
        """Returns the packs that are no longer needed."""
        chunks = {
            copy.digest: copy
            for copy in self._catalog
            if copy.pack in self._retiring and copy.digest in self._usage.oldest_user
        }
        in_disk_order = sorted(chunks.values(), key=lambda copy: (copy.pack, copy.offset))
        try:
            still_needed = set().union(*map_batches(self._move_batch, in_disk_order))
            self._target.finish()
        except BaseException as error:
            self._target.discard()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                return set()  # The next collection tries again.
            raise
        return self._retiring - still_needed

    def _move_batch(self, batch: list[Copy]) -> set[str]:
        """Returns the packs with a chunk that could not be read: they may be readable later."""
        with closing(Reader(self._packs)) as reader:
            lost = [copy.digest for copy in batch if not self._move(reader, copy.digest)]
        return {copy.pack for digest in lost for copy in self._catalog.copies(digest)}

    def _move(self, reader: Reader, digest: bytes) -> bool:
        for copy in sorted(self._catalog.copies(digest), key=self._must_move):
            if stored := reader.read_stored(copy):
                if self._must_move(copy):
                    self._target.append(digest, copy.length, stored)
                return True
        return False

    def _must_move(self, copy: Copy) -> bool:
        return copy.pack in self._retiring or self._usage.is_too_new(copy)


def _delete(directory: Path, packs: set[str]) -> None:
    """Delete these packs, what killed writers left, and the markers of packs that are gone."""
    for name in packs:
        (directory / name).unlink(missing_ok=True)
    names = set(list_directory(directory))
    for name in names:
        unfinished = name.endswith(PARTIAL) or (name.endswith(".tmp") and ".manifest." in name)
        orphan = name.endswith(SUSPECT) and name.removesuffix(SUSPECT) + PACK not in names
        if unfinished or orphan:
            (directory / name).unlink(missing_ok=True)
