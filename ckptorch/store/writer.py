"""Builds one checkpoint. The job is paused during `add_*`, so what can wait is left to `commit`."""

import errno
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import msgspec

from ckptorch.base import host
from ckptorch.base.durable import write_atomically
from ckptorch.errors import DamagedError
from ckptorch.store.blob import CHUNK_RECORD, Blob, Chunk, blob_of, chunks_of, digest_of
from ckptorch.store.catalog import Catalog
from ckptorch.store.compression import compress, looks_compressible
from ckptorch.store.files import make_private_directory
from ckptorch.store.intake import Intake
from ckptorch.store.manifest import Manifest, encode_manifest, manifest_path
from ckptorch.store.pack import SUSPECT, PackWriter, dirty_limit
from ckptorch.store.parallel import run_batches
from ckptorch.store.staging import Staged, Staging


class Stored(msgspec.Struct, frozen=True):
    logical_bytes: int
    new_bytes: int
    new_files: tuple[str, ...]


class Writer:
    """A context manager: leaving it without a commit removes what it wrote."""

    def __init__(
        self, catalog: Catalog, staging: Path | None, moved: Callable[[int], None]
    ) -> None:
        headroom = host.memory_headroom()
        self._directory = catalog.directory
        self._catalog = catalog
        self._moved = moved
        self._pack = PackWriter(self._directory, dirty_limit(headroom))
        self._staging = Staging(staging, self._directory, headroom)
        self._intake = Intake()
        self._lock = threading.Lock()
        self._lengths: dict[bytes, int] = {}  # Of every chunk in this checkpoint, by digest.
        self._reused_packs: set[str] = set()
        self._logical_bytes = 0
        self._failure: BaseException | None = None
        self._committed = False

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._failure = ValueError("The writer is closed.")
        self._intake.close()
        self._staging.close()
        if not self._committed:
            self._pack.discard()

    def add_stream(self, fd: int) -> Blob:
        """Read a blocking pipe or file to its end. Many threads may do so at once."""
        return self._count(blob_of(self._intake.read_stream(fd, self._keep)))

    def add_file(self, fd: int, size: int, *, extends: Blob | None = None) -> Blob:
        """Read the first `size` bytes, trusting that they start with `extends`."""
        head = b""
        if extends and extends.size <= size:
            known = list(takewhile(self._is_stored, chunks_of(extends.chunks)))
            if extends.size < size:
                # The last chunk ended with the file, not at a cut. Reading it again gives the
                # same chunks as reading everything, however small the appends.
                known = known[: len(extends.chunks) // CHUNK_RECORD.size - 1]
            self._reference(known)
            head = extends.chunks[: len(known) * CHUNK_RECORD.size]
        tail = self._intake.read_range(fd, blob_of(head).size, size, self._keep)
        return self._count(blob_of(head + tail))

    def reuse(self, blob: Blob) -> bool:
        """Keep an earlier blob in this checkpoint, unless part of it is missing or suspect."""
        if not all(map(self._is_stored, chunks_of(blob.chunks))):
            return False
        self._reference(chunks_of(blob.chunks))
        self._count(blob)
        return True

    def commit(self, number: int, document: bytes) -> Stored:
        """Make the checkpoint durable, with every blob that was added or reused."""
        self._intake.close()  # An `add_*` that raised may have left chunks on their way.
        if self._failure:
            raise self._failure
        path = manifest_path(self._directory, number)
        if path.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        self._failure = ValueError("A writer commits only once.")
        run_batches(self._pack_staged, self._staging.chunks)
        self._staging.close()
        packs = [self._pack.path] if self._pack.finish() else []
        self._check_reused_packs()
        encoded = encode_manifest(self._manifest(document, packs))
        make_private_directory(self._directory)
        try:
            write_atomically(path, encoded)
        except BaseException:
            # The manifest may be in place already, and must never outlive its pack.
            self._committed = True
            with suppress(OSError):
                path.unlink(missing_ok=True)
                self._committed = False
            raise
        self._committed = True
        new_files = tuple(map(str, (path, *packs)))
        return Stored(self._logical_bytes, self._pack.size + len(encoded), new_files)

    def _manifest(self, document: bytes, packs: list[Path]) -> Manifest:
        chunks = bytearray()  # Joining would hold an object for every chunk.
        for digest, length in self._lengths.items():
            chunks += CHUNK_RECORD.pack(digest, length)
        self._lengths.clear()
        names = [pack.name for pack in packs]
        return Manifest(document, bytes(chunks), names, sorted(self._reused_packs))

    def _keep(self, chunks: list[memoryview]) -> bytes:
        if self._failure:
            raise self._failure
        records = bytearray()
        try:
            for chunk in chunks:
                digest = digest_of(chunk)
                records += CHUNK_RECORD.pack(digest, len(chunk))
                if self._claim(digest, len(chunk)):
                    self._store(digest, chunk)
        except BaseException as error:
            self._failure = error  # Other blobs may already count on the chunk that was claimed.
            raise
        self._moved(sum(map(len, chunks)))
        return bytes(records)

    def _claim(self, digest: bytes, length: int) -> bool:
        """Make the chunk part of this checkpoint. True if the caller has to store it."""
        with self._lock:
            if digest in self._lengths:
                return False
            self._lengths[digest] = length
            pack = self._catalog.trusted_pack(digest)
            if pack:
                self._reused_packs.add(pack)
            return pack is None

    def _store(self, digest: bytes, chunk: memoryview) -> None:
        compressible = looks_compressible(chunk)
        can_wait = compressible or (self._staging.is_other_device and self._pack.is_slow)
        if not (can_wait and self._staging.put(digest, chunk, compressible)):
            self._pack.append(digest, len(chunk), compress(chunk) if compressible else chunk)

    def _pack_staged(self, batch: list[Staged]) -> None:
        for staged in batch:
            chunk = self._staging.get(staged)
            stored = compress(chunk) if staged.compressible else chunk
            self._pack.append(staged.digest, staged.length, stored)

    def _is_stored(self, chunk: Chunk) -> bool:
        return chunk.digest in self._lengths or bool(self._catalog.trusted_pack(chunk.digest))

    def _reference(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if self._claim(chunk.digest, chunk.length):
                self._failure = DamagedError("A pack proved damaged during the save. Save again.")

    def _count(self, blob: Blob) -> Blob:
        with self._lock:
            self._logical_bytes += blob.size
        return blob

    def _check_reused_packs(self) -> None:
        for name in self._reused_packs:
            pack = self._directory / name
            suspect = name in self._catalog.suspects or pack.with_suffix(SUSPECT).exists()
            if suspect or not pack.exists():
                raise DamagedError(f"{pack} was lost or found damaged during the save. Save again.")
