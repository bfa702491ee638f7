"""The content-addressed store of a job's checkpoints. docs/internals/store.md has its format."""

from ckptorch.store.formats import Blob
from ckptorch.store.local_copy import update_copy
from ckptorch.store.store import Store
from ckptorch.store.writer import Stored, Writer

__all__ = ["Blob", "Store", "Stored", "Writer", "update_copy"]
