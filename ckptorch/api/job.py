"""A handle on one job."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease, current_owner
from ckptorch.record.requests import Kind, Request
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
                if answer := _answer_to(request, journal):
                    if answer.number is None:
                        raise EngineError(f"The checkpoint failed: {answer.error}")
                    return answer.number
                if not running:
                    raise CkptorchError(f"Job {self.name!r} stopped before it could save.")
                time.sleep(_POLL_S / 5)
        finally:
            job.requests.withdraw(request)

    def pause(self) -> Status:
        """Save, stop, and give up the allocation. If no image can be made, the job runs on."""
        return _stop(self, "pause")

    def cancel(self) -> Status:
        """Stop at once, without saving. Earlier checkpoints stay, so the job can be resumed."""
        return _stop(self, "cancel")

    def resume(self, checkpoint: int | None = None) -> None:
        """Queue the job again, to go on from its last good checkpoint or from the one given."""
        job = open_job(self._path)
        with queueing.control(job):
            journal = job.journal()
            state = journal.state
            queueing.refuse_if_queued(job, state)
            job.refuse_shared_store()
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


def park(job: Job) -> Status:
    """Pause a job even if its save fails."""
    return _stop(job, "park")


def _stop(handle: Job, kind: Literal["pause", "park", "cancel"]) -> Status:
    job, cancels = open_job(handle.directory), kind == "cancel"
    with _take_over(job, kind):
        journal = job.journal()
        state = journal.state
        if state.ticket or (cancels and state.phase == "paused"):
            queueing.dequeue(state)
            reason = ON_REQUEST["cancel" if cancels else "pause"]
            journal.record(e.Ended("cancelled" if cancels else "paused", reason))
        if job.spec.sweep:
            from ckptorch.sweep.control import stop_trials

            stop_trials(job, Job.cancel if cancels else park)
    return handle.status()


@contextmanager
def _take_over(job: JobDirectory, kind: Kind) -> Iterator[None]:
    """Hold the job's lease, once its supervisor has done what is asked."""
    _, journal = glance(job.path)
    request = job.requests.post(kind)
    with ExitStack() as held:
        while True:
            if not current_owner(job.path):  # Trying for the lease fails on a full disk.
                with suppress(OwnedError):
                    held.enter_context(Lease(job.path, "control"))
                    break
            if refusal := _answer_to(request, journal):
                raise EngineError(
                    f"Job {job.name!r} could not be saved, and runs on unless you `ckptorch "
                    f"cancel` it: {refusal.error}"
                )
            time.sleep(_POLL_S)
        job.requests.withdraw(request)
        yield


def _answer_to(request: Request, journal: Journal) -> e.Answered | None:
    answers = (event for event in journal.catch_up() if isinstance(event, e.Answered))
    return next((each for each in answers if each.token == request.token), None)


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
    has_store_elsewhere = job.spec.checkpoint.dir and not job.store_owner()
    _bury(job.path)
    if has_store_elsewhere:
        remove_tree(job.checkpoints)


def _bury(path: Path) -> None:
    # Renamed first, so that a job is never seen half removed.
    grave = path.with_name(f".removed-{os.urandom(6).hex()}")
    path.rename(grave)
    index.forget(path)
    remove_tree(grave)
