"""A handle on one job."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from ckptorch.api import queueing
from ckptorch.api.status import ACTIVE, CheckpointInfo, Status, checkpoints_of, statuses
from ckptorch.api.watching import follow, glance, open_job
from ckptorch.errors import CkptorchError, DamagedError, EngineError, InputError, OwnedError
from ckptorch.files.paths import remove_tree
from ckptorch.record import events as e
from ckptorch.record import index
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.lease import Lease, current_owner
from ckptorch.submission import choose_scheduler

ON_REQUEST = {"pause": "Paused on request.", "cancel": "Cancelled by `ckptorch cancel`."}
_POLL_S = 0.1


class Job:
    """A handle on one job. It holds nothing open, and any number may be in use, on any host."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        """`name` is a job's name, or the path of its directory."""
        self._path = index.find(name if isinstance(name, str) else os.path.abspath(name))

    def __repr__(self) -> str:
        return f"Job({str(self._path)!r})"

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def directory(self) -> Path:
        """Holds the command's `stdout` and `stderr`."""
        return self._path

    def status(self) -> Status:
        return statuses([glance(self._path)])[0]

    def checkpoints(self) -> list[CheckpointInfo]:
        """Those that are kept, oldest first."""
        job = open_job(self._path)
        return checkpoints_of(job, job.journal().state)

    def wait(self, timeout: float | None = None) -> Status:
        """Until the job is neither queued nor running. Raises `TimeoutError` after `timeout` s."""
        began = time.monotonic()
        for (status,) in follow([self._path]):
            overdue = timeout is not None and time.monotonic() - began >= timeout
            if overdue and status.state in ACTIVE:
                raise TimeoutError(f"Job {self.name!r} is still {status.state}.")
        return status

    def checkpoint(self) -> int:
        """Save now. Returns the checkpoint's number once it is durable."""
        if (status := self.status()).state != "running":
            raise InputError(
                f"Job {self.name!r} is {status.state}, and only a running job can save."
            )
        job, journal = glance(self._path)
        if job.spec.sweep:
            raise InputError(f"{self.name!r} is a sweep, which needs no saving. Name a trial.")
        request = job.requests.post("checkpoint")
        try:
            while True:
                running = current_owner(self._path)
                for event in journal.catch_up():
                    if isinstance(event, e.Answered) and event.token == request.token:
                        if event.number is None:
                            raise EngineError(f"The checkpoint failed: {event.error}")
                        return event.number
                if not running:
                    raise CkptorchError(f"Job {self.name!r} stopped before it could save.")
                time.sleep(_POLL_S / 5)
        finally:
            job.requests.withdraw(request)

    def pause(self) -> Status:
        """Save, stop, and give up the allocation."""
        return self._stop("pause", e.Ended("paused", ON_REQUEST["pause"]))

    def cancel(self) -> Status:
        """Stop at once, without saving. Earlier checkpoints stay, so the job can be resumed."""
        return self._stop("cancel", e.Ended("cancelled", ON_REQUEST["cancel"]))

    def resume(self, checkpoint: int | None = None) -> None:
        """Queue the job again, to go on from its last good checkpoint or from the one given."""
        job = open_job(self._path)
        with queueing.control(job):
            journal = job.journal()
            state = journal.state
            queueing.refuse_if_queued(job, state)
            if checkpoint is None and state.phase == "completed":
                raise InputError(f"Job {self.name!r} has completed. --from N runs it again from N.")
            if checkpoint is not None and checkpoint not in state.checkpoints:
                kept = ", ".join(map(str, sorted(state.checkpoints))) or "none"
                raise InputError(
                    f"Job {self.name!r} has no checkpoint {checkpoint}. It has: {kept}."
                )
            scheduler = choose_scheduler(job.spec)
            if checkpoint is not None:
                journal.record(e.Rewound(checkpoint))
            index.remember(self._path)
            queueing.enqueue(job, journal, scheduler)

    def remove(self) -> None:
        """Delete the job's record, logs and checkpoints. Its own output files stay."""
        try:
            job = open_job(self._path)
        except DamagedError:
            # The path may be a mistyped one, to somebody's own folder with a job.json in it.
            if not ((self._path / "journal.log").is_file() and (self._path / "lease").is_dir()):
                raise
            with Lease(self._path, "control"):
                _bury(self._path)
            return
        with queueing.control(job):
            queueing.refuse_if_queued(job, job.journal().state)
            if job.spec.sweep:
                from ckptorch.sweep.control import trial_jobs

                for trial in trial_jobs(job):
                    trial.cancel()
                    trial.remove()
            discard(job)

    def _stop(self, kind: Literal["pause", "cancel"], ended: e.Ended) -> Status:
        job = open_job(self._path)
        with ExitStack() as held:
            request = job.requests.post(kind)
            while True:
                try:
                    held.enter_context(Lease(self._path, "control"))
                    break
                except OwnedError:
                    time.sleep(_POLL_S)
            job.requests.withdraw(request)
            journal = job.journal()
            state = journal.state
            if state.ticket or (kind == "cancel" and state.phase == "paused"):
                queueing.dequeue(state)
                journal.record(ended)
            if job.spec.sweep:
                from ckptorch.sweep.control import stop_trials

                stop_trials(job, kind)
        return self.status()


def retire(job: Job, reason: str) -> None:
    """Stop a job for good, and free its checkpoints. One that has ended keeps its own verdict."""
    job.cancel()
    directory = open_job(job.directory)
    with Lease(directory.path, "control"):
        journal = directory.journal()
        if kept := tuple(journal.state.checkpoints):
            journal.record(e.Removed(kept))
        for store in (directory.checkpoints, *directory.path.glob("workers/*/checkpoints")):
            remove_tree(store)
        if journal.state.exit_code is None:
            journal.record(e.Ended("stopped", reason))


def discard(job: JobDirectory) -> None:
    _bury(job.path)
    if job.spec.checkpoint.dir:
        remove_tree(job.checkpoints)


def _bury(path: Path) -> None:
    # Renamed first, so that a job is never seen half removed.
    grave = path.with_name(f".removed-{os.urandom(6).hex()}")
    path.rename(grave)
    index.forget(path)
    remove_tree(grave)
