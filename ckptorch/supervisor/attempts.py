"""Keeps a job going within one allocation: start or restore, and again after each setback."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base.processes import describe_status
from ckptorch.errors import (
    CkptorchError,
    DamagedError,
    EngineError,
    InputError,
    UnfitNodeError,
    WorkerDiedError,
)
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.record.worker_layout import is_rank
from ckptorch.runtime import environment, selection
from ckptorch.runtime.execution import Execution, Means, execute
from ckptorch.runtime.manifest import Manifest, read_manifest
from ckptorch.sdk.scheduler import Allocation
from ckptorch.store import Store
from ckptorch.supervisor import lifecycle, vitals
from ckptorch.supervisor.lifecycle import Restore, Start
from ckptorch.supervisor.lookout import Lookout
from ckptorch.supervisor.saving import adopt_unrecorded, record_setback
from ckptorch.supervisor.watch import Exited, Stopped, Unsavable, Watch


class Attempts:
    def __init__(
        self,
        job: JobDirectory,
        journal: Journal,
        lease: Lease,
        lookout: Lookout,
        allocation: Allocation | None,
    ) -> None:
        self._job = job
        self._spec = job.spec
        self._journal = journal
        self._state = journal.state
        self._lease = lease
        self._lookout = lookout
        self._allocation = allocation
        self._store = Store(job.checkpoints)
        self._trouble = "they are all gone"

    def run(self) -> e.Ended:
        try:
            self._env = environment.prepare(self._spec)
        except InputError:
            # A scheduler that ends the allocation kills `setup` too, which is not its fault.
            if stop := self._lookout.stop_behind_an_end():
                return self._after_stop(Stopped(stop, None))
            raise
        adopt_unrecorded(self._store, self._journal)
        ended = None
        while not ended:
            attempt = lifecycle.next_attempt(self._state, self._spec, self._trouble)
            if isinstance(attempt, e.Ended):
                ended = attempt if not self._switch_engine(self._trouble) else None
            elif stop := self._lookout.stop():
                ended = self._after_stop(Stopped(stop, None))
            else:
                ended = self._try(attempt)
        return ended

    def _try(self, attempt: Start | Restore) -> e.Ended | None:
        """None if there is to be another attempt."""
        number = attempt.number if isinstance(attempt, Restore) else None
        try:
            outcome = self._restore(number) if number else self._start()
        except UnfitNodeError as error:
            self._journal.record(e.Setback("unfit", str(error)))
            requeues = self._allocation is not None
            return lifecycle.after_unfit_node(
                self._state, self._spec, str(error), can_requeue=requeues
            )
        except DamagedError as error:
            if not number:
                raise
            self._note_setback("damage", str(error), number)
            return self._unless_on_its_own()
        except EngineError as error:
            return self._after_loss("restore", error, number)
        match outcome:
            case Stopped():
                return self._after_stop(outcome)
            case Unsavable():
                self._journal.record(e.Abandoned(self._state.engine or "", outcome.reason))
                return self._unless_out_of_time()
            case Exited():
                return self._unless_stopping(outcome.status) or self._after_exit(outcome, number)
            case EngineError():
                return self._after_loss("crash", outcome, lifecycle.fallback_point(self._state))

    def _start(self) -> Exited | Stopped | Unsavable | EngineError:
        choice = selection.choose(self._spec, self._env, self._state.abandoned_engines)
        self._journal.record(e.Started(choice.means.engine, choice.why))
        for warning in filter(None, (choice.objection, choice.caveat)):
            self._journal.warn(warning)
        with self._execute(choice.means, None) as execution:
            self._note_aside(execution.start())
            return self._watch(execution)

    def _restore(self, number: int) -> Exited | Stopped | Unsavable | EngineError:
        began = time.monotonic()
        manifest = read_manifest(self._store, number)
        means = selection.means_to_restore(manifest, self._env, self._spec.checkpoint.scratch)
        undisturbed = self._state.undisturbed == number
        with self._execute(means, manifest) as execution:
            self._journal.record(e.Restoring(number))
            self._note_aside(execution.restore(undisturbed=undisturbed))
            self._journal.record(e.Restored(number, time.monotonic() - began))
            return self._watch(execution)

    @contextmanager
    def _execute(self, means: Means, origin: Manifest | None) -> Iterator[Execution]:
        with (
            execute(self._job, means, origin, self._journal.warn) as execution,
            vitals.reporting(execution, self._job.path),
        ):
            yield execution

    def _watch(self, execution: Execution) -> Exited | Stopped | Unsavable | EngineError:
        """An error is returned, to tell a job that was lost from one that never came back."""
        try:
            return Watch(
                self._job,
                self._journal,
                self._lease,
                self._lookout,
                execution,
                jitter_s=self._allocation.jitter_s if self._allocation else 0.0,
                has_alternative=self._has_alternative,
            ).run()
        except EngineError as error:
            return error

    def _after_exit(self, exited: Exited, restored: int | None) -> e.Ended | None:
        description = describe_status(exited.status)
        point = lifecycle.fallback_point(self._state)
        if lifecycle.is_crash(exited.status, restored=bool(restored), saved=bool(point)):
            self._note_setback("crash", f"it {description}", point)
            if not lifecycle.keeps_crashing(self._state, self._spec):
                return self._unless_out_of_time()
            if self._switch_engine(self._trouble):
                return None
            description += ", again after every restore"
        return lifecycle.after_exit(exited.status, description)

    def _after_loss(
        self, kind: e.SetbackKind, error: Exception, number: int | None
    ) -> e.Ended | None:
        if ended := self._unless_stopping():
            return ended
        worker = error.worker if isinstance(error, WorkerDiedError) else None
        self._note_setback(kind, str(error), number, worker)
        given_up = lifecycle.after_loss(self._state, self._spec, str(error))
        return self._unless_on_its_own() or given_up

    def _unless_on_its_own(self) -> e.Ended | None:
        """A rank must not go back alone. Its group decides where all go on from."""
        return e.Ended("paused", self._trouble) if is_rank(self._spec) else None

    def _note_setback(
        self, kind: e.SetbackKind, reason: str, number: int | None, worker: str | None = None
    ) -> None:
        self._trouble = reason
        record_setback(self._journal, self._spec, e.Setback(kind, reason, number, worker))

    def _after_stop(self, stopped: Stopped) -> e.Ended:
        ended = lifecycle.after_stop(
            self._state,
            self._spec,
            self._lookout.stop() or stopped.stop,
            used_s=time.monotonic() - self._lookout.began,
            can_requeue=self._allocation is not None,
        )
        if stopped.error:
            failure = f"The last checkpoint failed: {stopped.error}"
            if stopped.stop == "deadline" and not self._state.has_saved_work:
                return e.Ended("failed", failure)  # Another allocation would only end the same way.
            ended = replace(ended, reason=f"{ended.reason or ''} {failure}".strip())
        return replace(ended, stopped_at=stopped.number)

    def _unless_stopping(self, status: int | None = None) -> e.Ended | None:
        """An end that the scheduler caused is no verdict on the job, even if its status is 0."""
        stop = self._lookout.stop_behind_an_end(wait=status != 0)
        # Ctrl-C and a plain kill reach only the supervisor, but `kill -1` or a shutdown reach all.
        killed = stop == "interrupted" and (status is None or status < 0 or status > 128)
        if stop and (killed or stop in ("evicted", "descheduled")):
            return self._after_stop(Stopped(stop, None))
        return None

    def _unless_out_of_time(self) -> e.Ended | None:
        deadline = self._lookout.deadline
        if deadline and time.monotonic() > deadline and self._allocation:
            return self._after_stop(Stopped("deadline", None))
        return None

    def _has_alternative(self, run_s: float) -> bool:
        if lifecycle.may_switch_engine(self._state, self._spec, run_s):
            tried = [*self._state.abandoned_engines, self._state.engine or ""]
            with suppress(CkptorchError):
                return not selection.choose(self._spec, self._env, tried).objection
        return False

    def _switch_engine(self, reason: str) -> bool:
        """After every restore has failed. Damage is not the engine's fault."""
        kept = self._state.checkpoints.values()
        run_s = max((each.saved.run_s for each in kept), default=0.0)
        if not all(each.failures for each in kept) or not self._has_alternative(run_s):
            return False
        self._journal.record(e.Abandoned(self._state.engine or "", reason))
        return True

    def _note_aside(self, aside: Path | None) -> None:
        if aside:
            message = f"files were rolled back; what that removed is kept in {aside}"
            self._journal.record(e.Notice(message, warning=False))
