"""The content-addressed store that holds a job's checkpoints. See docs/store.md for its format."""

from ckptorch.store.blob import Blob
from ckptorch.store.store import Store
from ckptorch.store.writer import Stored, Writer

__all__ = ["Blob", "Store", "Stored", "Writer"]
