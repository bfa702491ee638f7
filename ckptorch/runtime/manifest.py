"""All that a checkpoint consists of. The store keeps it as the checkpoint's document."""

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.files.snapshot import Entry
from ckptorch.record.events import Saved
from ckptorch.runtime.fitness import Needs
from ckptorch.store import Blob, Store

FORMAT = 1


class Manifest(Struct, frozen=True):
    saved: Saved
    """Stands in for the journal's line if that is lost."""
    engine: str
    engine_version: str
    image: dict[str, Blob]
    files: dict[str, Entry | None]
    globs: tuple[str, ...]
    namespaces: bool
    clocks: dict[int, int]
    needs: Needs | None

    def encode(self) -> bytes:
        return durable.encode(self, FORMAT)


def read_manifest(store: Store, number: int) -> Manifest:
    return durable.decode(store.document(number), Manifest, FORMAT, f"Checkpoint {number}")
