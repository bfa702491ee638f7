"""The checkpoints of one job. One process at a time may write; any number may read."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from ckptorch.base.durable import sync_directory
from ckptorch.errors import DamagedError
from ckptorch.store import fileio, formats
from ckptorch.store.garbage import collect_garbage
from ckptorch.store.reader import LostChunkError, Packs, Reader
from ckptorch.store.writer import Writer


class Store:
    def __init__(
        self, directory: Path, *, staging: Path | None = None, local_copy: Path | None = None
    ) -> None:
        """`staging` is a node-local directory. Neither is touched before the first write.

        A restore reads from `local_copy` whatever that has, and has undamaged.
        """
        self.moved_bytes = 0
        """Bytes saved or restored so far. It is only for progress bars, so it takes no lock."""
        self._directory = directory.absolute()
        self._staging = staging
        self._packs = Packs(self._directory)
        self._local = Packs(local_copy) if local_copy else None

    def numbers(self) -> list[int]:
        """The committed checkpoints in ascending order, damaged or not."""
        return formats.manifest_numbers(self._directory)

    def document(self, number: int) -> bytes:
        if self._local:
            with suppress(OSError, DamagedError):
                return formats.read_manifest(self._local.directory, number).document
        return self._manifest(number).document

    def writer(self, headroom: int | None = None) -> Writer:
        """Reads every pack's index, so call it before the job is paused.

        Its buffers take a share of `headroom`, which by default is all the memory that is free.
        """
        return Writer(self._packs.reload(), self._staging, self._count, headroom)

    def stream(self, blob: formats.Blob, share: float = 1.0) -> Iterator[bytes]:
        """The blob's chunks in order, each verified before it is given out.

        Streams that are read at the same time divide the cores by their `share`.
        """
        batches = fileio.map_batches(self._read, formats.chunks_of(blob.chunks), share)
        with self._explaining_lost_chunks(), closing(batches):
            for batch in batches:
                self._count(sum(map(len, batch)))
                yield from batch

    def matching_prefix(self, blob: formats.Blob, fd: int) -> int:
        """How many leading bytes of the file equal the blob, in whole chunks. Reads no pack."""

        def first_difference(batch: list[formats.Chunk]) -> int | None:
            for digest, length, offset in batch:
                if formats.digest_of(fileio.read_at(fd, length, offset)) != digest:
                    return offset
            return None

        with closing(
            fileio.map_batches(first_difference, formats.chunks_of(blob.chunks))
        ) as offsets:
            return next((offset for offset in offsets if offset is not None), blob.size)

    def write_from(self, blob: formats.Blob, fd: int, offset: int) -> None:
        """Write the blob from a chunk boundary on. The file is neither truncated nor synced."""
        chunks = [chunk for chunk in formats.chunks_of(blob.chunks) if chunk.offset >= offset]
        if offset != (chunks[0].offset if chunks else blob.size):
            raise ValueError(f"{offset} is not a chunk boundary of the blob.")
        self._deliver(chunks, partial(fileio.write_at, fd))

    def deliver(self, blob: formats.Blob, write: Callable[[bytes, int], None]) -> None:
        """Pass each verified chunk and its offset to `write`, from many threads, in any order."""
        self._deliver(formats.chunks_of(blob.chunks), write)

    def verify(self, number: int, *, skip_new: bool = False) -> None:
        """Read and hash the checkpoint's chunks; with `skip_new`, only those it did not store."""
        manifest = self._manifest(number)
        catalog = self._packs.reload()
        skipped = manifest.new_packs if skip_new else []
        chunks = (
            chunk
            for chunk in formats.chunks_of(manifest.chunks)
            if not skipped or catalog.trusted_pack(chunk.digest) not in skipped
        )
        # Go on past the first damage, so that the next checkpoint avoids all of it.
        lost = [digest for batch in fileio.map_batches(self._find_lost, chunks) for digest in batch]
        if lost:
            raise self._damage_error(lost[0])

    def copy_checkpoint(self, number: int, directory: Path) -> None:
        """Copy a checkpoint into a new store. Files never change, so hard links will do."""
        fileio.make_private_directory(directory)
        for path in (
            *self._directory.glob("*.pack"),
            formats.manifest_path(self._directory, number),
        ):
            try:
                os.link(path, directory / path.name)
            except OSError:
                shutil.copy(path, directory)
                with open(directory / path.name, "rb") as copy:
                    os.fsync(copy.fileno())
        sync_directory(directory)

    def remove(self, numbers: Iterable[int]) -> None:
        """Drop these checkpoints and collect all garbage. No writer may be at work."""
        if not self._directory.exists():
            return
        for number in numbers:
            formats.manifest_path(self._directory, number).unlink(missing_ok=True)
        # No crash may bring back a manifest whose chunks are gone.
        sync_directory(self._directory)
        collect_garbage(self._packs)

    def _manifest(self, number: int) -> formats.Manifest:
        try:
            return formats.read_manifest(self._directory, number)
        except DamagedError:
            self._check_is_mounted()
            raise

    def _check_is_mounted(self) -> None:
        """One that has lost all its files at once is more likely absent than damaged."""
        if not fileio.list_directory(self._directory):
            cause = "No checkpoints here. Is the file system mounted?"
            raise FileNotFoundError(errno.ENOENT, cause, str(self._directory))

    def _read(self, batch: list[formats.Chunk]) -> list[bytes]:
        with self._reading() as read:
            return [read(chunk.digest) for chunk in batch]

    @contextmanager
    def _reading(self) -> Iterator[Callable[[bytes], bytes]]:
        """Yields a function that reads a chunk by its digest, for one thread."""
        with closing(Reader(self._packs)) as stored:
            if not self._local:
                yield stored.read
                return

            def read(digest: bytes) -> bytes:
                with suppress(OSError):
                    if (chunk := local.find(digest)) is not None:
                        return chunk
                return stored.read(digest)

            with closing(Reader(self._local)) as local:
                yield read

    def _deliver(
        self, chunks: Iterable[formats.Chunk], write: Callable[[bytes, int], None]
    ) -> None:
        def deliver_batch(batch: list[formats.Chunk]) -> None:
            with self._reading() as read:
                for chunk in batch:
                    write(read(chunk.digest), chunk.offset)
                    self._count(chunk.length)

        with self._explaining_lost_chunks():
            fileio.run_batches(deliver_batch, chunks)

    def _count(self, size: int) -> None:
        self.moved_bytes += size

    def _find_lost(self, batch: list[formats.Chunk]) -> list[bytes]:
        with closing(Reader(self._packs)) as reader:
            return [chunk.digest for chunk in batch if reader.find(chunk.digest) is None]

    @contextmanager
    def _explaining_lost_chunks(self) -> Iterator[None]:
        try:
            yield
        except LostChunkError as error:
            raise self._damage_error(error.digest) from None

    def _damage_error(self, digest: bytes) -> DamagedError:
        """The error that names the file to blame for a lost chunk."""
        self._check_is_mounted()
        catalog = self._packs.reload()
        if copies := catalog.copies(digest):
            path, offset = self._directory / copies[0].pack, copies[0].offset
            return DamagedError(
                f"{path} is damaged: the chunk at byte {offset} fails its checksum."
            )
        absent = [pack for pack in self._packs_once_holding(digest) if pack not in catalog.packs]
        reasons = [catalog.unreadable[pack] for pack in absent if pack in catalog.unreadable]
        reasons = reasons or list(catalog.unreadable.values())
        reasons = reasons or [f"{self._directory / pack} is missing." for pack in absent]
        return DamagedError(" ".join(reasons) or f"A pack is missing from {self._directory}.")

    def _packs_once_holding(self, digest: bytes) -> list[str]:
        for number in self.numbers():
            with suppress(DamagedError):
                manifest = self._manifest(number)
                if digest in manifest.chunks:
                    return manifest.new_packs + manifest.reused_packs
        return []
