"""The event loop of every allocation: launch the workload, watch it, save it, and retry.

`save_timing` decides when to save, and `retry` decides what follows an exit or a failure.
"""

import time
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from ckptorch.base.processes import describe_status
from ckptorch.errors import DamagedError, EngineError, InputError, UnfitNodeError, WorkerDiedError
from ckptorch.record import events as e
from ckptorch.record.messages import Request
from ckptorch.supervisor import retry
from ckptorch.supervisor.hooks import CheckpointHook
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.save_timing import SavePlanner
from ckptorch.supervisor.saving import record_setback, warn_of_risk
from ckptorch.supervisor.workload import Exited, Outcome, Stopped, Workload


class Loop:
    def __init__(self, workload: Workload) -> None:
        context = workload.context
        self._workload = workload
        self._job, self._spec = context.job, workload.spec
        self._journal, self._state = context.journal, workload.state
        self._lease, self._watcher = context.lease, context.watcher
        self._can_requeue = context.allocation is not None
        self._jitter_s = context.allocation.jitter_s if context.allocation else 0.0
        self._hook = CheckpointHook(context.job)
        self._last_failure = "they are all gone"

    def run(self) -> e.Ended:
        """Launch the workload, and again after each failure, until the allocation is over."""
        while True:
            if given_up := retry.before_launch(self._state, self._spec, self._last_failure):
                if not self._workload.switch_engine(self._last_failure):
                    return given_up
                continue
            checkpoint = retry.fallback_point(self._state)
            with closing(self._workload):
                outcome = self._launch(checkpoint) or self._watch()
            if ended := self._conclude(outcome, restored=checkpoint is not None):
                return ended
            if self._can_requeue and self._watcher.is_past_deadline():
                return self._after_stop("deadline")

    # One launch

    def _launch(self, checkpoint: int | None) -> Outcome | None:
        if stop := self._watcher.stop():
            return Stopped(stop)
        try:
            self._workload.launch(checkpoint)
        except UnfitNodeError as error:
            return e.Setback("unfit", str(error))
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
        return None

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
        if planner.is_review_due():
            self._lease.check()
            planner.review(self._workload.measure())
        if outcome := self._workload.poll():
            return outcome
        stop, requests = planner.stop(), self._job.requests.pending("checkpoint")
        if stop == "cancel":
            return Stopped(stop)
        is_due = planner.is_save_due()
        if stop or self._workload.wants_save(is_due=is_due, is_requested=bool(requests)):
            return self._save(planner, stop, requests)
        return None

    def _save(
        self, planner: SavePlanner, stop: Stop | None, requests: list[Request]
    ) -> Outcome | None:
        on_durable = partial(self._answer, requests)
        result = self._workload.save(lambda: stop or planner.stop(), on_durable)
        planner.note_save()
        if result.outcome:
            requests = self._job.requests.pending("checkpoint")
        self._answer(requests, result.number, result.error)
        if result.outcome or result.number:
            return result.outcome
        if stop == "pause":  # To stop now would lose the work since the last checkpoint.
            self._answer(self._job.requests.pending("pause"), None, result.error)
        elif stop:
            return Stopped(stop, None, result.error)
        warn_of_risk(self._journal, "Checkpoints are failing", result.error)
        return None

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
            case Stopped(stop, number, error):
                return stop and self._after_stop(self._watcher.stop() or stop, number, error)
            case Exited(status):
                return self._if_killed_by_stop(status) or self._after_exit(status, restored)
            case e.Setback():
                return self._if_killed_by_stop(None) or self._after_setback(outcome)
            case e.Ended():
                return self._if_killed_by_stop(outcome.exit_code) or outcome

    def _if_killed_by_stop(self, status: int | None) -> e.Ended | None:
        """An exit that the scheduler caused says nothing about the job, even with status 0."""
        stop = self._watcher.stop_that_explains_an_exit(wait=status != 0)
        return self._after_stop(stop) if stop and retry.is_caused_by(stop, status) else None

    def _after_exit(self, status: int, restored: bool) -> e.Ended | None:
        description, checkpoint = describe_status(status), retry.fallback_point(self._state)
        if retry.is_crash(status, restored=restored, saved=checkpoint is not None):
            self._record(e.Setback("crash", f"it {description}", checkpoint))
            if not retry.keeps_crashing(self._state, self._spec):
                return None
            if self._workload.switch_engine(self._last_failure):
                return None
            description += ", again after every restore"
        return retry.after_exit(status, description)

    def _after_setback(self, setback: e.Setback) -> e.Ended | None:
        self._record(setback)
        return retry.after_setback(self._state, self._spec, setback, can_requeue=self._can_requeue)

    def _record(self, setback: e.Setback) -> None:
        self._last_failure = setback.reason
        record_setback(self._journal, self._spec, setback)

    def _after_stop(
        self, stop: Stop, number: int | None = None, error: str | None = None
    ) -> e.Ended:
        used_s = time.monotonic() - self._watcher.began
        ended = retry.after_stop(
            self._state, self._spec, stop, error, used_s=used_s, can_requeue=self._can_requeue
        )
        return replace(ended, stopped_at=number)
