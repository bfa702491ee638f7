"""The event loop of every allocation: launch the workload, watch it, save it, and retry.

`save_timing` decides when to save, and `retry` decides what follows an exit or a failure.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from msgspec.structs import replace

from ckptorch.base.processes import describe_status
from ckptorch.errors import DamagedError, EngineError, InputError, UnfitNodeError, WorkerDiedError
from ckptorch.record import events as e
from ckptorch.record.messages import Request
from ckptorch.record.worker_layout import is_part
from ckptorch.supervisor import retry
from ckptorch.supervisor.hooks import CheckpointHook
from ckptorch.supervisor.memory_kills import MemoryKills
from ckptorch.supervisor.outage import LONGEST_IDLE_S, explain
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.save_timing import SavePlanner
from ckptorch.supervisor.saving import record_setback, warn_of_risk
from ckptorch.supervisor.workload import Exited, Outcome, SaveResult, Stopped, Workload

_LEASE_CHECK_S = 60.0


class Loop:
    def __init__(self, workload: Workload) -> None:
        context = workload.context
        self._workload = workload
        self._job, self._spec = context.job, workload.spec
        self._journal, self._state = context.journal, workload.state
        self._lease, self._watcher = context.lease, context.watcher
        self._outage = context.outage
        self._can_requeue = context.allocation is not None
        self._jitter_s = context.allocation.jitter_s if context.allocation else 0.0
        self._hook = CheckpointHook(context.job)
        self._last_failure = "they are all gone"
        self._next_lease_check = 0.0
        self._starved_from: set[int | None] = set()
        """The checkpoints from which the job went on, and was then killed for lack of memory."""

    def run(self) -> e.Ended:
        """Launch the workload, and again after each failure, until the allocation is over."""
        try:
            return self._launch_until_ended()
        finally:
            self._workload.shut_down()

    def _launch_until_ended(self) -> e.Ended:
        while True:
            if given_up := retry.before_launch(self._state, self._spec, self._last_failure):
                if not self._workload.switch_engine(self._last_failure):
                    return given_up
                continue
            checkpoint = retry.fallback_point(self._state)
            self._memory_kills = MemoryKills()
            with closing(self._workload):
                launch = partial(self._launch, checkpoint)
                outcome = self._outage.wait_out(launch, LONGEST_IDLE_S) or self._watch()
            if ended := self._conclude(outcome, restored=checkpoint is not None):
                return ended
            if self._can_requeue and self._watcher.is_past_deadline():
                return self._after_stop("deadline")

    # One launch

    def _launch(self, checkpoint: int | None) -> Outcome | None:
        if stop := self._watcher.stop():
            return Stopped(stop)
        try:
            self._lease.check()
            return self._workload.launch(checkpoint)
        except OSError:
            self._workload.close()
            raise
        except UnfitNodeError as error:
            return e.Setback("unfit", str(error), checkpoint)
        except EngineError as error:
            return e.Setback("restore", str(error), checkpoint)
        except DamagedError as error:
            if not checkpoint:
                raise
            return e.Setback("damage", str(error), checkpoint)
        except InputError:
            # A scheduler that ends the allocation kills the job's `setup` lines too.
            if stop := self._watcher.stop_that_explains_an_exit():
                return Stopped(stop)
            raise

    def _watch(self) -> Outcome:
        workload, jitter_s = self._workload, self._jitter_s + self._workload.stop_delay_s
        planner = SavePlanner(self._spec, self._journal, self._watcher, jitter_s)
        while True:
            saves = self._state.saves
            try:
                outcome = self._step(planner)
            except EngineError as error:
                worker = error.worker if isinstance(error, WorkerDiedError) else None
                outcome = e.Setback("crash", str(error), retry.fallback_point(self._state), worker)
            if self._state.saves > saves:
                self._hook.start(self._state)
            if outcome:
                return outcome
            time_left_s = planner.time_left_s()
            self._watcher.nap(min(workload.tick_s, 1 if time_left_s is None else time_left_s))

    def _step(self, planner: SavePlanner) -> Outcome | None:
        """A part that the storage fails is left to the next step, and holds up no other part."""
        if planner.is_review_due():
            self._memory_kills.look()
            with self._despite_storage_errors():
                self._check_lease_if_due()
            with self._despite_storage_errors():
                planner.review(self._workload.measure())
        with self._despite_storage_errors():
            if outcome := self._workload.poll():
                return outcome
        stop, requests, wants_save = planner.stop(), [], False
        if stop == "cancel":
            return Stopped(stop)
        with self._despite_storage_errors():
            requests = self._watcher.pending("checkpoint")
        with self._despite_storage_errors():
            wants_save = bool(stop) or self._workload.wants_save(
                is_due=planner.is_save_due(), is_requested=bool(requests)
            )
        return self._save(planner, stop, requests) if wants_save else None

    def _check_lease_if_due(self) -> None:
        """Seldom while it is being renewed, since each renewal has checked it too."""
        now = time.monotonic()
        if now >= self._next_lease_check or not self._lease.is_safe():
            self._lease.check()
            self._next_lease_check = now + min((now - self._watcher.began) / 4, _LEASE_CHECK_S)

    @contextmanager
    def _despite_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._outage.report(error)

    def _save(
        self, planner: SavePlanner, stop: Stop | None, requests: list[Request]
    ) -> Outcome | None:
        on_durable = partial(self._answer, requests)
        try:
            result = self._workload.save(lambda: stop or planner.stop(), on_durable)
        except OSError as error:
            result = SaveResult(None, explain(error), may_pass=True)
        planner.note_save()
        has_failed = not result.number and isinstance(result.outcome, e.Setback | None)
        with self._despite_storage_errors():
            if result.outcome:
                requests = self._job.requests.pending("checkpoint")
            self._answer(requests, result.number, result.error)
            if has_failed and stop == "pause":  # To stop now would lose the unsaved work.
                self._answer(self._job.requests.pending("pause"), None, result.error)
            if has_failed and not result.outcome and stop in (None, "pause"):
                warn_of_risk(self._journal, "Checkpoints are failing", result.error)
        if result.outcome or result.number or stop in (None, "pause"):
            return result.outcome
        return Stopped(stop, None, result.error, result.may_pass)

    def _answer(
        self, requests: list[Request], number: int | None, error: str | None = None
    ) -> None:
        """Empties the list, so that no request is answered twice."""
        while requests:
            self._journal.record(e.Answered(requests[-1].token, number, None if number else error))
            self._job.requests.withdraw(requests.pop())

    # What follows it. Each returns None if the workload is to be launched again.

    def _conclude(self, outcome: Outcome, *, restored: bool) -> e.Ended | None:
        match outcome:
            case Stopped(stop):
                return stop and self._after_stop(self._watcher.stop() or stop, outcome)
            case Exited(status):
                return self._if_killed_by_stop(status) or self._after_exit(status, restored)
            case e.Setback():
                return self._if_killed_by_stop(None) or self._after_setback(outcome)
            case e.Ended():
                return self._if_killed_by_stop(outcome.exit_code) or outcome

    def _if_killed_by_stop(self, status: int | None) -> e.Ended | None:
        """An exit that the scheduler caused says nothing about the job, even with status 0."""
        stop = self._watcher.stop_that_explains_an_exit()
        if stop and retry.is_caused_by(stop, status, got_term=self._watcher.got_term):
            return self._after_stop(stop)
        return None

    def _after_exit(self, status: int, restored: bool) -> e.Ended | None:
        description, checkpoint = describe_status(status), retry.fallback_point(self._state)
        is_crash = retry.is_crash(status, restored=restored, saved=checkpoint is not None)
        is_crash &= not is_part(self._spec)  # It reports deaths itself, and cannot go back alone.
        if self._memory_kills.is_recent():
            if status == 0:
                self._journal.warn(retry.COMPLETED_AFTER_MEMORY_KILL)
                return replace(retry.after_exit(status, description), out_of_memory=True)
            setback = e.Setback("crash", f"it {description}")
            if is_crash and self._may_retry_after_memory_kill(setback):
                return None
            return retry.for_lack_of_memory(retry.after_exit(status, description))
        if is_crash:
            self._record(e.Setback("crash", f"it {description}", checkpoint))
            if not retry.keeps_crashing(self._state, self._spec):
                return None
            if self._workload.switch_engine(self._last_failure):
                return None
            description += ", again after every restore"
        return retry.after_exit(status, description)

    def _after_setback(self, setback: e.Setback) -> e.Ended | None:
        may_be_starved = setback.kind in ("crash", "restore")
        if not (setback.out_of_memory or (may_be_starved and self._memory_kills.is_recent())):
            self._record(setback)
        elif not self._may_retry_after_memory_kill(setback):
            return retry.for_lack_of_memory(e.Ended("failed", f"Last of all, {setback.reason}"))
        return retry.after_setback(self._state, self._spec, setback, can_requeue=self._can_requeue)

    def _may_retry_after_memory_kill(self, setback: e.Setback) -> bool:
        """Once from each checkpoint, since a save or another job may have taken the memory.

        The setback names no checkpoint, which is not at fault and is needed once there is more.
        """
        self._record(replace(setback, number=None, out_of_memory=True))
        checkpoint = retry.fallback_point(self._state)
        is_first = checkpoint not in self._starved_from
        self._starved_from.add(checkpoint)
        return is_first and self._spec.limits.retries > 0

    def _record(self, setback: e.Setback) -> None:
        self._last_failure = setback.reason
        record_setback(self._journal, self._spec, setback)

    def _after_stop(self, stop: Stop, last_save: Stopped | None = None) -> e.Ended:
        last_save = last_save or Stopped(stop)
        ended = retry.after_stop(
            self._state,
            self._spec,
            stop,
            last_save.error,
            may_pass=last_save.may_pass,
            used_s=time.monotonic() - self._watcher.began,
            can_requeue=self._can_requeue,
        )
        return replace(ended, stopped_at=last_save.number)
