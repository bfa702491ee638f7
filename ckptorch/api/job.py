"""A handle on one job."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from ckptorch.api import queueing
from ckptorch.api.status import ACTIVE, CheckpointInfo, Status, checkpoints_of, statuses
from ckptorch.errors import CkptorchError, EngineError, InputError, OwnedError
from ckptorch.files.paths import remove_tree
from ckptorch.record import events as e
from ckptorch.record import index
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.lease import Lease, current_owner
from ckptorch.submission import choose_scheduler

_POLL_S = 0.1
_LONGEST_BETWEEN_QUERIES_S = 30.0


class Job:
    """It holds nothing open, and any number of handles may be used at once, on any host."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        """`name` is a job's name, or the path of its directory."""
        self._job = JobDirectory(
            index.find(name if isinstance(name, str) else os.path.abspath(name))
        )
        self._journal = self._job.journal()

    def __repr__(self) -> str:
        return f"Job({str(self.directory)!r})"

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def directory(self) -> Path:
        return self._job.path

    def status(self) -> Status:
        return statuses([(self._job, self._journal)])[0]

    def checkpoints(self) -> list[CheckpointInfo]:
        """Those that are kept, oldest first."""
        self._journal.catch_up()
        return checkpoints_of(self._job, self._journal.state)

    def wait(self, timeout: float | None = None) -> Status:
        """Until the job is neither queued nor running. Raises `TimeoutError` after `timeout` s."""
        return self._wait(timeout, lambda: None)

    def checkpoint(self) -> int:
        """Save now. Returns the checkpoint's number once it is durable."""
        if (status := self.status()).state != "running":
            raise InputError(
                f"Job {self.name!r} is {status.state}, and only a running job can save."
            )
        request = self._job.requests.post("checkpoint")
        try:
            while True:
                running = current_owner(self.directory)
                for event in self._journal.catch_up():
                    if isinstance(event, e.Answered) and event.token == request.token:
                        if event.number is None:
                            raise EngineError(f"The checkpoint failed: {event.error}")
                        return event.number
                if not running:
                    raise CkptorchError(f"Job {self.name!r} stopped before it could save.")
                time.sleep(_POLL_S / 5)
        finally:
            self._job.requests.withdraw(request)

    def pause(self) -> Status:
        """Save, stop, and give up the allocation."""
        return self._stop("pause", e.Ended("paused", "Paused on request."))

    def cancel(self) -> Status:
        """Stop at once, without saving. Earlier checkpoints stay, so the job can be resumed."""
        return self._stop("cancel", e.Ended("cancelled", "Cancelled by `ckptorch cancel`."))

    def resume(self, checkpoint: int | None = None) -> None:
        """Queue the job again, to go on from its last good checkpoint or from the one given."""
        with Lease(self.directory, "control"):
            self._journal.catch_up()
            state = self._journal.state
            queueing.refuse_if_queued(self._job, state)
            if checkpoint is None and state.phase == "completed":
                raise InputError(f"Job {self.name!r} has completed. --from N runs it again from N.")
            if checkpoint is not None and checkpoint not in state.checkpoints:
                kept = ", ".join(map(str, sorted(state.checkpoints))) or "none"
                raise InputError(
                    f"Job {self.name!r} has no checkpoint {checkpoint}. It has: {kept}."
                )
            scheduler = choose_scheduler(self._job.spec)
            if checkpoint is not None:
                self._journal.record(e.Rewound(checkpoint))
            index.remember(self.directory)
            queueing.enqueue(self._job, self._journal, scheduler)

    def remove(self) -> None:
        """Delete the job's record, logs and checkpoints. Its own output files stay."""
        with Lease(self.directory, "control"):
            self._journal.catch_up()
            queueing.refuse_if_queued(self._job, self._journal.state)
            discard(self._job)

    def _wait(self, timeout: float | None, on_poll: Callable[[], None]) -> Status:
        began = last_query = time.monotonic()
        status = self.status()
        while status.state in ACTIVE:
            on_poll()
            now = time.monotonic()
            if timeout is not None and now - began > timeout:
                raise TimeoutError(f"Job {self.name!r} is still {status.state}.")
            time.sleep(_POLL_S)
            self._journal.catch_up()
            # The journal is cheap to read. The scheduler is asked less and less often.
            patience = min(1 + (now - began) / 10, _LONGEST_BETWEEN_QUERIES_S)
            if self._journal.state.phase not in ACTIVE or now - last_query > patience:
                status, last_query = self.status(), now
        on_poll()
        return status

    def _stop(self, kind: Literal["pause", "cancel"], ended: e.Ended) -> Status:
        with ExitStack() as held:
            request = self._job.requests.post(kind)
            while True:
                try:
                    held.enter_context(Lease(self.directory, "control"))
                    break
                except OwnedError:
                    time.sleep(_POLL_S)
            self._job.requests.withdraw(request)
            self._journal.catch_up()
            state = self._journal.state
            if state.ticket or (kind == "cancel" and state.phase == "paused"):
                queueing.dequeue(state)
                self._journal.record(ended)
        return self.status()


def discard(job: JobDirectory) -> None:
    # Renamed first, so that a job is never seen half removed.
    grave = job.path.with_name(f".removed-{job.id}")
    job.path.rename(grave)
    index.forget(job.path)
    remove_tree(job.checkpoints)
    remove_tree(grave)
