"""Copies one checkpoint to a node's own disk, so that a restore there spares the file server."""

import errno
import os
from pathlib import Path

from ckptorch.base import host
from ckptorch.base.durable import open_atomically
from ckptorch.store import formats
from ckptorch.store.pack import dirty_limit
from ckptorch.store.reader import Catalog


def update_copy(store: Path, number: int, copy: Path, room: int) -> None:
    """Make `copy` a store with this checkpoint alone. It may grow by `room` bytes.

    A copy that is left unfinished does no harm, since readers take from the store what it lacks.
    """
    chunks, catalog = formats.read_manifest(store, number).chunks, Catalog(store)
    packs = {catalog.trusted_pack(chunk.digest) for chunk in formats.chunks_of(chunks)}
    wanted = [*filter(None, packs), formats.manifest_path(store, number).name]
    present = set(os.listdir(copy))
    for name in present.difference(wanted):
        room += (copy / name).stat().st_size
        (copy / name).unlink()
    missing = [name for name in wanted if name not in present]
    if sum((store / name).stat().st_size for name in missing) > room:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(copy))
    step = dirty_limit(host.memory_headroom())  # Unwritten pages count against the job's memory.
    for name in missing:
        with open(store / name, "rb") as source, open_atomically(copy / name) as target:
            while os.sendfile(target.fileno(), source.fileno(), None, step):
                os.fdatasync(target.fileno())
