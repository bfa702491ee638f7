"""The usual workload: one command under an engine."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path

from ckptorch.base.units import format_size
from ckptorch.errors import CkptorchError, EngineError, UnfitNodeError
from ckptorch.record import events as e
from ckptorch.record.worker_layout import is_member, is_rank
from ckptorch.runtime import environment, fitness, selection
from ckptorch.runtime.checkpoint import set_up
from ckptorch.runtime.environment import scratch_root
from ckptorch.runtime.manifest import read_manifest
from ckptorch.runtime.processes import EngineSetup, JobProcesses
from ckptorch.sdk.engine import Traits
from ckptorch.store import Store
from ckptorch.supervisor import files, retry
from ckptorch.supervisor.fence import Fence
from ckptorch.supervisor.health import HealthCheck, reporting_activity
from ckptorch.supervisor.rehearsal import RESERVE_BYTES, Rehearsals
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.save_timing import SaveCost
from ckptorch.supervisor.saving import SaveCalledOffError, Saver, adopt_unrecorded, warn_of_risk
from ckptorch.supervisor.workload import Context, Exited, Outcome, SaveResult, Stopped, Workload

_SIGNALLED = "the scheduler began to end the job while it was being saved"
HELD = "the job was held still, since its lease could not be renewed"
_MOST_HELD_SAVES = 2


class SingleJob(Workload):
    def __init__(self, context: Context, local_copy: Path | None = None) -> None:
        super().__init__(context)
        self._local_copy = local_copy
        self._store = Store(self.job.checkpoints, local_copy=local_copy)
        self._resources = ExitStack()
        self._traits: Traits = {}
        self._has_changed_installation = False
        adopt_unrecorded(self._store, self.journal)

    @cached_property
    def _env(self) -> environment.Environment:
        return environment.prepare(self.spec)

    def launch(self, checkpoint: int | None) -> Outcome | None:
        began, origin = time.monotonic(), None
        if checkpoint:
            origin = read_manifest(self._store, checkpoint)
            if origin.needs:  # First, since the job's `setup` lines may crash on such a CPU too.
                fitness.check_cpu(origin.needs)
            engine = selection.engine_to_restore(origin, self._env, self.spec)
        else:
            choice = selection.choose(self.spec, self._env, self.state.abandoned_engines)
            engine = choice.engine
            self.journal.record(e.Started(engine.name, choice.why))
            for warning in choice.warnings:
                self.journal.warn(warning)
        enter = self._resources.enter_context
        stage = set_up(self.job, engine, origin, self.journal.warn, self._local_copy)
        self._processes, checkpointer = enter(stage)
        self._prepare(self._processes)
        self._traits = self._processes.traits
        if granted := getattr(self.context.allocation, "memory_bytes", None):
            checkpointer.memory.requested = granted
        self._processes.is_out_of_time = self._is_out_of_time
        enter(reporting_activity(self._processes, checkpointer, self.job.path))
        try:
            files.start_or_restore(checkpointer, self.journal, checkpoint)
        except EngineError as error:
            if not (checkpoint and retry.is_last_try(self.state, self.spec, checkpoint)):
                raise
            self._after_last_try(engine, checkpoint, error)
            return None
        self._fence = enter(closing(Fence(self.context.lease, self._processes)))
        if checkpoint:
            self.journal.record(e.Restored(checkpoint, time.monotonic() - began))
        self._checkpointer = checkpointer
        self._saver = Saver(self.spec, self.journal, self._processes, checkpointer, checkpoint)
        self._health = HealthCheck(self.spec, self._processes, restored=bool(checkpoint))
        self._rehearsals = Rehearsals(self.job, self.journal, engine, checkpointer.memory)
        self._resources.callback(self._rehearsals.abort)
        return None

    def _prepare(self, processes: JobProcesses) -> None:
        """For a subclass to add to the job's container, before anything runs in it."""

    def _after_last_try(self, engine: EngineSetup, checkpoint: int, failure: EngineError) -> None:
        """Before a checkpoint is given up, rule out that the fault is this node's."""
        self.close()
        try:
            scratch = scratch_root(self.spec)
            working = selection.working_installation(engine.name, self._env, scratch, fresh=True)
        except EngineError as error:
            raise UnfitNodeError(str(error)) from failure
        if working != engine.installation and not self._has_changed_installation:
            self._has_changed_installation = True
            self.launch(checkpoint)
        elif retry.suspects_node(self.state, checkpoint):
            raise UnfitNodeError(f"Its restores keep failing here: {failure}") from failure
        else:
            raise failure

    def poll(self) -> Outcome | None:
        if self._fence.is_holding:
            return None
        self._checkpointer.check_files()
        if (status := self._processes.poll()) is not None:
            return self._after_exit(status)
        self._health.check_signs_of_life()
        if reason := self._rehearsals.poll():
            if self._abandon_engine(reason, self._processes.run_s):
                return Stopped(None)
            warn_of_risk(self.journal, "A trial restore failed", reason)
        return None

    def _after_exit(self, status: int) -> Outcome:
        is_illegal = status in (-signal.SIGILL, 128 + signal.SIGILL)  # The second, from a shell.
        if is_illegal and (reason := self._checkpointer.explain_illegal_instruction()):
            return e.Setback("unfit", reason)
        return Exited(status)

    def measure(self) -> SaveCost:
        self._health.check_for_gpus()
        if obstacle := self._health.new_obstacle():
            warn_of_risk(self.journal, "Checkpoints will fail", obstacle)
        return SaveCost(self._processes.memory_bytes(), self._processes.restart_s)

    def wants_save(self, *, is_due: bool, is_requested: bool) -> bool:
        if self._fence.is_holding:
            return False
        readiness = self._processes.proceed()
        return readiness == "saved" or (readiness == "ready" and (is_due or is_requested))

    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        if reason := stop():
            self._rehearsals.abort()
            if self._is_signalled():
                return SaveResult(None, _SIGNALLED, Stopped(reason))
        if not self._fence.wait_for_release():
            return SaveResult(None, HELD, may_pass=True)
        # A job that is about to be ended anyway has nothing to lose by a try.
        if reason in (None, "pause") and (shortage := self._memory_shortage()):
            return SaveResult(None, shortage)
        for _ in range(_MOST_HELD_SAVES):
            times_held = self._fence.times_held
            number = self._saver.save(
                # A rank never runs on after a save: its group launches all ranks again together.
                is_last=lambda: is_rank(self.spec) or stop() is not None,
                deadline=self.watcher.deadline,
                waits_for_storage=lambda: self._has_time_for_last_save(stop()),
                before_commit=partial(self._check_before_commit, times_held),
                on_durable=on_durable,
            )
            if number or self._fence.times_held == times_held:
                break
            if not self._fence.wait_for_release():
                break
            self._fence.continue_again()
        if not number:
            outcome = self._after_failed_save(reason)
            return SaveResult(None, self._saver.error, outcome, self._saver.storage_failed)
        if self._processes.frozen:
            self._rehearsals.abort()
        if not self._rehearsals.running:
            self._saver.prune()
            files.drop_first_contents(self._checkpointer, self.job, self.state)
        if self._processes.frozen:
            return SaveResult(number, outcome=Stopped(stop() or "deadline", number))
        plan, deadline = self.state.plan, self.watcher.deadline
        margin_s = (plan and plan.margin_s) or 0
        self._rehearsals.consider(number, deadline and deadline - margin_s - time.monotonic())
        return SaveResult(number)

    def _memory_shortage(self) -> str | None:
        """Why a save might get the job killed. A rehearsal that is in its way is ended."""
        memory = self._checkpointer.memory
        needed = memory.for_save()
        if self._rehearsals.running and memory.room() < needed + RESERVE_BYTES:
            self._rehearsals.abort()
        if memory.room_before_kill() >= needed:
            return None
        rounded = 1 << needed.bit_length()  # So that the warning is the same at each save.
        return (
            "the job is so near its memory limit that a save, which takes up to "
            f"{format_size(rounded)} more, might get it killed. Raise resources.memory. Until "
            "then, the only try is at the end of each allocation."
        )

    def _after_failed_save(self, stop: Stop | None) -> Outcome | None:
        if (status := self._processes.poll()) is not None:
            return self._after_exit(status)
        never_saved = self._saver.engine_failed and not self.state.has_saved_work
        may_restart = never_saved and stop in (None, "deadline")
        if may_restart and self._abandon_engine(self._saver.error, self._processes.run_s):
            return Stopped(None)
        return None

    def _is_out_of_time(self) -> bool:
        allocation = self.context.allocation
        return self.watcher.is_past_deadline(allocation.jitter_s if allocation else 0.0)

    def _has_time_for_last_save(self, stop: Stop | None) -> bool:
        has_deadline = self.watcher.deadline is not None
        return stop == "deadline" and has_deadline and not self._is_out_of_time()

    def _check_before_commit(self, times_held_before: int) -> None:
        self.context.lease.check()
        if self._fence.times_held != times_held_before:  # The image might hold a SIGSTOP.
            raise SaveCalledOffError(HELD)
        if self._is_signalled():
            raise SaveCalledOffError(_SIGNALLED)

    def _is_signalled(self) -> bool:
        """Restored, its processes would act on the scheduler's TERM, and might exit with 0."""
        # A worker's supervisor cannot ask the scheduler, but nobody else sends it a TERM.
        watcher = self.watcher
        signalled = watcher.got_term if is_member(self.spec) else watcher.job_was_signalled()
        return signalled and self._processes.is_imaged

    def close(self) -> None:
        self._resources.close()

    def switch_engine(self, reason: str) -> bool:
        kept = self.state.checkpoints.values()
        run_s = max((each.saved.run_s for each in kept), default=0.0)
        # A checkpoint with no failure was damaged, which is not the engine's fault.
        return all(each.failures for each in kept) and self._abandon_engine(reason, run_s)

    def _abandon_engine(self, reason: str, run_s: float) -> bool:
        """Give the engine up, if little work is lost by that and another suits the job."""
        engine = self.state.engine or ""
        if retry.may_switch_engine(self.state, self.spec, run_s):
            with suppress(CkptorchError):
                tried = [*self.state.abandoned_engines, engine]
                if selection.choose(self.spec, self._env, tried, self._traits).suits:
                    self.journal.record(e.Abandoned(engine, reason))
                    return True
        return False
