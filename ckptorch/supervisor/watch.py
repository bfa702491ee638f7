"""The loop that runs beside a job, until the job ends or has to stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ckptorch import registry
from ckptorch.errors import EngineError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.record.requests import Request
from ckptorch.runtime.execution import Execution
from ckptorch.runtime.gpu import DeviceWatch
from ckptorch.supervisor import timing
from ckptorch.supervisor.health import Revival
from ckptorch.supervisor.hooks import CheckpointHook
from ckptorch.supervisor.lifecycle import Stop
from ckptorch.supervisor.lookout import Lookout
from ckptorch.supervisor.rehearsal import Rehearsals
from ckptorch.supervisor.saving import Saver

_TICK_S = 0.1
_REVIEW_EVERY_S = 5.0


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
        self._jitter_s = jitter_s
        self._has_alternative = has_alternative
        self._saver = Saver(self._spec, journal, lease, execution)
        self._hook = CheckpointHook(job)
        self._devices = DeviceWatch(self._spec, registry.engine(execution.means.engine))
        self._rehearsals = Rehearsals(job, journal, execution)
        self._revival = Revival(execution.processes) if execution.origin else None
        self._running_since = self._last_save = self._reviewed = time.monotonic()
        self._plan = self._review()

    def run(self) -> Exited | Stopped | Unsavable:
        """Raises `EngineError` if the job is lost."""
        try:
            while not (outcome := self._step()):
                time_left_s = self._time_left_s()
                self._lookout.nap(_TICK_S if time_left_s is None else min(_TICK_S, time_left_s))
            return outcome
        finally:
            self._rehearsals.abort()

    def _step(self) -> Exited | Stopped | Unsavable | None:
        if (status := self._execution.poll()) is not None:
            return Exited(status)
        if self._revival and (trouble := self._revival.trouble()):
            raise EngineError(trouble)
        now = time.monotonic()
        # Often at first, when a job's memory grows fastest.
        if now - self._reviewed > min(
            _REVIEW_EVERY_S, max(0.5, self._reviewed - self._running_since)
        ):
            self._plan = self._review()
        if stop := self._stop():
            return self._save_and_stop(stop)
        readiness = self._execution.proceed()
        wanted = self._waiting_requests() or self._is_save_due(now)
        if readiness == "saved" or (readiness == "ready" and wanted):
            return self._save_and_go_on()
        if reason := self._rehearsals.poll():
            if self._has_alternative(self._execution.run_s):
                return Unsavable(reason)
            self._warn_of_risk("A trial restore failed", reason)
        return None

    def _save_and_go_on(self) -> Stopped | Unsavable | None:
        requests = self._waiting_requests()

        def answer(number: int | None) -> None:
            error = None if number else self._saver.error
            while requests:
                self._journal.record(e.Answered(requests[-1].token, number, error))
                self._job.requests.withdraw(requests.pop())

        number = self._saver.save(
            is_last=lambda: self._stop() is not None,
            deadline=self._lookout.deadline,
            on_durable=answer,
        )
        answer(number)
        self._last_save = time.monotonic()
        if self._execution.frozen:
            return self._stopped(self._stop() or "deadline", number)
        if number is None:
            if self._execution.poll() is None:
                if self._other_engine_may_save():
                    return Unsavable(self._saver.error)
                self._warn_of_risk("Checkpoints are failing", self._saver.error)
            return None
        if not self._rehearsals.running:
            self._saver.prune()
        self._hook.start(self._journal.state)
        self._plan = self._review()
        self._rehearsals.consider(number, self._time_left_s())
        return None

    def _save_and_stop(self, stop: Stop) -> Exited | Stopped | Unsavable:
        self._rehearsals.abort()
        if stop == "cancel":
            return Stopped(stop, None)
        number = self._saver.save(is_last=lambda: True, deadline=self._lookout.deadline)
        if number is None:
            if (status := self._execution.poll()) is not None:
                return Exited(status)
            if stop == "deadline" and self._other_engine_may_save():
                return Unsavable(self._saver.error)
        return self._stopped(stop, number)

    def _stopped(self, stop: Stop, number: int | None) -> Stopped:
        self._rehearsals.abort()
        self._saver.prune()
        if number:
            self._hook.start(self._journal.state)
        error = None if number else self._saver.error
        for request in self._waiting_requests():
            self._journal.record(e.Answered(request.token, number, error))
            self._job.requests.withdraw(request)
        return Stopped(stop, number, error)

    def _warn_of_risk(self, headline: str, reason: str) -> None:
        self._journal.warn(f"{headline}, so this job may not survive its time limit: {reason}")

    def _other_engine_may_save(self) -> bool:
        hopeless = self._saver.engine_failed and not self._journal.state.has_saved_work
        return hopeless and self._has_alternative(self._execution.run_s)

    def _waiting_requests(self) -> list[Request]:
        return [each for each in self._job.requests.pending() if each.kind == "checkpoint"]

    def _stop(self) -> Stop | None:
        return self._lookout.stop() or ("deadline" if self._time_left_s() == 0 else None)

    def _time_left_s(self) -> float | None:
        """Until the last save has to begin."""
        stops = []
        if deadline := self._lookout.deadline:
            stops.append(
                timing.time_to_stop(deadline, self._plan.margin_s or 0, self._running_since)
            )
        if (total_s := self._spec.limits.total_time_s) is not None:
            stops.append(self._lookout.began + total_s - self._journal.state.used_s)
        return max(min(stops) - time.monotonic(), 0) if stops else None

    def _is_save_due(self, now: float) -> bool:
        return self._plan.every_s is not None and now - self._last_save >= self._plan.every_s

    def _review(self) -> e.Planned:
        self._lease.check()
        self._devices.check(self._execution.processes())
        self._reviewed = now = time.monotonic()
        deadline, state = self._lookout.deadline, self._journal.state
        plan = timing.plan(
            self._spec.checkpoint,
            state,
            memory_bytes=self._execution.memory_bytes(),
            elapsed_s=now - self._lookout.began,
            remaining_s=deadline and deadline - now,
            jitter_s=self._jitter_s,
            restart_s=self._execution.restart_s,
        )
        if not state.plan or _differs(plan, state.plan):
            self._journal.record(plan)
        return plan


def _differs(new: e.Planned, old: e.Planned) -> bool:
    """By enough to be worth a line in the journal."""

    def moved(a: float | None, b: float | None) -> bool:
        return a != b if a is None or b is None else abs(a - b) > 1 + b / 4

    end, old_end = (p.remaining_s and p.at + p.remaining_s for p in (new, old))
    return (
        moved(new.margin_s, old.margin_s)
        or moved(new.every_s, old.every_s)
        or abs((end or 0) - (old_end or 0)) > 5
    )
