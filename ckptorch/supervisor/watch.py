"""The loop that runs beside a job, until the job ends or has to stop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ckptorch.errors import EngineError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.record.requests import Request
from ckptorch.record.worker_layout import is_rank
from ckptorch.runtime.execution import Execution
from ckptorch.runtime.gpu import DeviceWatch
from ckptorch.sdk import registry
from ckptorch.supervisor.health import Revival
from ckptorch.supervisor.hooks import CheckpointHook
from ckptorch.supervisor.lifecycle import Stop
from ckptorch.supervisor.lookout import Lookout
from ckptorch.supervisor.planner import Planner
from ckptorch.supervisor.rehearsal import Rehearsals
from ckptorch.supervisor.saving import Saver

_TICK_S = 0.1


@dataclass(frozen=True)
class Exited:
    status: int


@dataclass(frozen=True)
class Stopped:
    stop: Stop
    number: int | None
    """The checkpoint that the job was frozen in, if the last save succeeded."""
    error: str | None = None


@dataclass(frozen=True)
class Unsavable:
    """Checkpoints fail, or cannot be restored, and another engine may do better."""

    reason: str


class Watch:
    def __init__(
        self,
        job: JobDirectory,
        journal: Journal,
        lease: Lease,
        lookout: Lookout,
        execution: Execution,
        *,
        jitter_s: float,
        has_alternative: Callable[[float], bool],
    ) -> None:
        self._job = job
        self._spec = job.spec
        self._journal = journal
        self._lease = lease
        self._lookout = lookout
        self._execution = execution
        self._has_alternative = has_alternative
        self._saver = Saver(self._spec, journal, lease, execution, self._is_spoiled)
        self._hook = CheckpointHook(job)
        self._devices = DeviceWatch(self._spec, registry.engine(execution.means.engine))
        self._rehearsals = Rehearsals(job, journal, execution)
        self._revival = Revival(execution.processes) if execution.origin else None
        self._planner = Planner(self._spec, journal, lookout, jitter_s)
        self._review()

    def run(self) -> Exited | Stopped | Unsavable:
        """Raises `EngineError` if the job is lost."""
        try:
            while not (outcome := self._step()):
                time_left_s = self._planner.time_left_s()
                self._lookout.nap(_TICK_S if time_left_s is None else min(_TICK_S, time_left_s))
            return outcome
        finally:
            self._rehearsals.abort()

    def _step(self) -> Exited | Stopped | Unsavable | None:
        if (status := self._execution.poll()) is not None:
            return Exited(status)
        if self._revival and (trouble := self._revival.trouble()):
            raise EngineError(trouble)
        if self._planner.is_review_due():
            self._review()
        if stop := self._planner.stop():
            return self._save_and_stop(stop)
        readiness = self._execution.proceed()
        wanted = self._waiting_requests() or self._planner.is_save_due()
        if readiness == "saved" or (readiness == "ready" and wanted):
            return self._save_and_go_on()
        if reason := self._rehearsals.poll():
            if self._has_alternative(self._execution.run_s):
                return Unsavable(reason)
            self._warn_of_risk("A trial restore failed", reason)
        return None

    def _save_and_go_on(self) -> Stopped | Unsavable | None:
        answer = partial(self._answer, self._waiting_requests())
        number = self._saver.save(
            is_last=lambda: is_rank(self._spec) or self._planner.stop() is not None,
            deadline=self._lookout.deadline,
            on_durable=answer,
        )
        answer(number)
        self._planner.note_save()
        if self._execution.frozen:
            return self._stopped(self._planner.stop() or "deadline", number)
        if number is None:
            if self._execution.poll() is None:
                if self._other_engine_may_save():
                    return Unsavable(self._saver.error)
                self._warn_of_risk("Checkpoints are failing", self._saver.error)
            return None
        if not self._rehearsals.running:
            self._saver.prune()
        self._hook.start(self._journal.state)
        self._review()
        self._rehearsals.consider(number, self._planner.time_left_s())
        return None

    def _save_and_stop(self, stop: Stop) -> Exited | Stopped | Unsavable | None:
        self._rehearsals.abort()
        if stop == "cancel" or self._is_spoiled():
            return Stopped(stop, None)
        number = self._saver.save(is_last=lambda: True, deadline=self._lookout.deadline)
        if number is None:
            if (status := self._execution.poll()) is not None:
                return Exited(status)
            if stop == "deadline" and self._other_engine_may_save():
                return Unsavable(self._saver.error)
            if stop == "pause" and self._refuse_to_pause():
                return None
        return self._stopped(stop, number)

    def _refuse_to_pause(self) -> bool:
        """Its unsaved work would be lost. A program that saves itself has kept what it can."""
        requests = self._job.requests.pending()
        imaged = registry.images_processes(self._execution.means.engine)
        if not imaged or any(each.kind == "park" for each in requests):
            return False
        self._answer([each for each in requests if each.kind == "pause"], None)
        self._warn_of_risk("Checkpoints are failing", self._saver.error)
        return True

    def _answer(self, requests: list[Request], number: int | None) -> None:
        """Empties the list."""
        error = None if number else self._saver.error
        while requests:
            self._journal.record(e.Answered(requests[-1].token, number, error))
            self._job.requests.withdraw(requests.pop())

    def _stopped(self, stop: Stop, number: int | None) -> Stopped:
        self._rehearsals.abort()
        self._saver.prune()
        if number:
            self._hook.start(self._journal.state)
        self._answer(self._waiting_requests(), number)
        return Stopped(stop, number, None if number else self._saver.error)

    def _is_spoiled(self) -> bool:
        """A restored process would act on the scheduler's TERM, and might even exit with 0."""
        imaged = registry.images_processes(self._execution.means.engine)
        # A worker's supervisor cannot ask the scheduler, but nobody else sends it a TERM.
        is_member = self._spec.workers is not None and self._spec.workers.member is not None
        signalled = self._lookout.got_term if is_member else self._lookout.job_was_signalled()
        return imaged and signalled

    def _warn_of_risk(self, headline: str, reason: str) -> None:
        self._journal.warn(f"{headline}, so this job may not survive its time limit: {reason}")

    def _other_engine_may_save(self) -> bool:
        hopeless = self._saver.engine_failed and not self._journal.state.has_saved_work
        return hopeless and self._has_alternative(self._execution.run_s)

    def _waiting_requests(self) -> list[Request]:
        return [each for each in self._job.requests.pending() if each.kind == "checkpoint"]

    def _review(self) -> None:
        self._lease.check()
        self._devices.check(self._execution.processes())
        self._planner.review(self._execution.memory_bytes(), self._execution.restart_s)
