"""Keeps a copy of a part's newest cut on its own node, for as long as its supervisor lives."""

import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ckptorch.base import host
from ckptorch.errors import CkptorchError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime.scratch import scratch_path
from ckptorch.store import Store, update_copy


class LocalCopy:
    def __init__(self, job: JobDirectory) -> None:
        self.path: Path | None = None
        self._store = job.checkpoints
        self._copier = ThreadPoolExecutor(1)
        self._copying: Future[None] | None = None
        scratch = scratch_path(job)
        prefix = f"{scratch.name}-copy-"
        for left_by_a_killed_supervisor in scratch.parent.glob(f"{prefix}*"):
            shutil.rmtree(left_by_a_killed_supervisor, ignore_errors=True)
        with suppress(OSError):  # The launch says what is wrong with checkpoint.scratch.
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=scratch.parent))

    def has(self, number: int) -> bool:
        return self.path is not None and number in Store(self.path).numbers()

    def update(self, number: int, memory_room: int) -> None:
        """In the background. It leaves the job half of the free disk, or of the free memory."""
        if self._copying:
            self._copying.cancel()
        if self.path:
            room = host.free_bytes(self.path)
            room = min(room, memory_room) if host.is_memory_backed(self.path) else room
            self._copying = self._copier.submit(
                update_copy, self._store, number, self.path, room // 2
            )

    def new_failure(self) -> str | None:
        """Why the last update has failed, said once."""
        if not (self._copying and self._copying.done()):
            return None
        copying, self._copying = self._copying, None
        try:
            copying.result()
        except FileNotFoundError:
            pass  # The store has dropped that checkpoint, or merged its packs, for a newer one.
        except (OSError, CkptorchError) as error:
            return getattr(error, "strerror", None) or str(error)
        return None

    def remove(self) -> None:
        if self.path:
            shutil.rmtree(self.path, ignore_errors=True)
