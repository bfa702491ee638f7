"""A sweep as a workload: reads the trials, asks the policy, records its decisions, and acts.

A decision is in the journal before anything is done about it, and every action can be repeated.
So the controller may be killed at any moment.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random

from ckptorch.base.processes import last_lines
from ckptorch.control import actions
from ckptorch.control.status import glance, statuses
from ckptorch.errors import CkptorchError, EngineError, InputError, OwnedError
from ckptorch.record import events as e
from ckptorch.sdk.batch import Queues
from ckptorch.spec.model import Sweep
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.workload import Context, Outcome, SaveResult, Stopped, Workload
from ckptorch.sweep import sampling
from ckptorch.sweep.policies import Decision, Exhaustive, New, Policy
from ckptorch.sweep.policies.asha import Asha, rungs
from ckptorch.sweep.policies.median import Median
from ckptorch.sweep.policies.pbt import Pbt
from ckptorch.sweep.runner import TrialRunner
from ckptorch.sweep.trial_jobs import TrialJobs, trial_id, trial_paths
from ckptorch.sweep.trials import Change, Created, Dismissed, SweepLog, Trial

_ACTIONS_AT_ONCE = 16
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.05, 1.0
_SILENCE_S = 60.0
_MOST_SILENT_FAILURES = 3
_MOST_UNSAVED_STOPS = 3


class Controller(Workload):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert self.spec.sweep
        self._sweep = self.spec.sweep
        self._policy = policy_for(self._sweep)
        self._jobs = TrialJobs(self.job)
        self._queues = Queues()
        self._warned: set[str] = set()
        self._read_journals()

    def _read_journals(self) -> None:
        self._log = SweepLog(self.job.path, self._sweep.metric)
        self._pool = ThreadPoolExecutor(_ACTIONS_AT_ONCE)
        self._runners: dict[str, TrialRunner] = {}
        self._last_seen: object = None
        self._is_in_step = True

    @property
    def _trials(self) -> list[Trial]:
        return list(self._log.trials.values())

    def launch(self, checkpoint: int | None) -> None:
        self.journal.record(e.Advanced())
        self._check_that_clones_can_differ()

    def poll(self) -> Outcome | None:
        if self.watcher.stop():
            return None  # No further trial is to start.
        began = time.process_time()
        self.context.lease.check()
        if not self._is_in_step:  # The storage failed in mid-round, so go on as after a crash.
            self._pool.shutdown()
            self._read_journals()
        self._is_in_step = False
        try:
            is_done = self._steer()
        except CkptorchError as error:
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            self._stop_trials("park")
            raise
        self._is_in_step = True
        # Quick while trials are, and never busy enough to take a core from them.
        patient_s = _SHORTEST_NAP_S + (time.monotonic() - self.watcher.began) / 2000
        self.tick_s = min(max(patient_s, 4 * (time.process_time() - began)), _LONGEST_NAP_S)
        return self._outcome() if is_done else None

    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        """All that the controller knows is in its journal, and the trials run on without it."""
        if stop() == "pause":
            self._is_in_step = False
            try:
                self._stop_trials("pause")
            except (EngineError, OwnedError) as error:
                return SaveResult(None, str(error))
        return SaveResult(None, outcome=Stopped(stop()))

    def wants_save(self, *, is_due: bool, is_requested: bool) -> bool:
        return False

    def close(self) -> None:
        self._pool.shutdown()
        self._is_in_step = False
        if self.watcher.stop() == "descheduled":
            self._stop_trials("cancel")

    def _stop_trials(self, kind: actions.StopKind) -> None:
        self._pool.shutdown()
        self.context.lease.check()
        actions.stop_all(trial_paths(self.job), kind)

    def _steer(self) -> bool:
        """One round of observing, deciding and acting. True once the sweep is over."""
        changed = self._observe()
        self._check_for_lost_work()
        seen = [(trial.is_paused, trial.is_open) for trial in self._trials]
        if changed or seen != self._last_seen:
            self._decide()
        self._last_seen = seen
        self._check_for_silence()
        self._act()
        return not changed and all(t.closed for t in self._trials) and not self._ask_policy()

    def _open_runners(self) -> list[TrialRunner]:
        """Creates the jobs of new trials, so every clone is made before its parent runs on."""
        for trial in self._trials:
            if not trial.closed and trial.id not in self._runners:
                self._runners[trial.id] = TrialRunner(trial, self._log, self._jobs, self._pool)
        return [runner for runner in self._runners.values() if not runner.trial.closed]

    def _observe(self) -> bool:
        due = [runner for runner in self._open_runners() if runner.needs_a_look()]
        found = statuses([glance(runner.path) for runner in due], self._queues)
        changes = [c for runner, each in zip(due, found, strict=True) for c in runner.observe(each)]
        self._log.record(changes)
        # What is written after the last round, such as the model, meets no check before a clone.
        for runner in due:
            if runner.trial.closed and (complaint := self._jobs.shared_write(runner.path)):
                self._warn_once("shared write", complaint)
        return bool(changes)

    def _decide(self) -> None:
        while decisions := self._overruns() or self._ask_policy():
            self._log.record(list(self._changes(decisions)))
        waiting = [trial for trial in self._trials if trial.is_open]
        if all(trial.is_paused and not trial.wants_to_run for trial in waiting):
            self._log.record(
                Dismissed(t.id, f"Not promoted from step {t.until:g}.") for t in waiting
            )

    def _overruns(self) -> Sequence[Decision]:
        most = self._sweep.policy.max_steps
        late = [trial for trial in self._trials if most and trial.is_open and trial.step > most]
        return [Dismissed(trial.id, f"It went past policy.max_steps ({most}).") for trial in late]

    def _ask_policy(self) -> Sequence[Decision]:
        taken = sum(trial.wants_to_run for trial in self._trials)
        return self._policy.decide(self._trials, slot_is_free=taken < self._sweep.parallel)

    def _changes(self, decisions: Sequence[Decision]) -> Iterator[Change]:
        sweep, index = self._sweep, len(self._trials)
        for decision in decisions:
            if not isinstance(decision, New):
                yield decision
                continue
            if parent := decision.parent:
                mutable = sweep.policy.mutable or sweep.space
                chance = Random(f"{sweep.seed}/{index}")
                params = sampling.perturb(sweep.space, parent.params, mutable, chance)
            elif sweep.sampler == "tpe":
                params = sampling.suggest(sweep, self._trials, index)
            else:
                params = sampling.sample(sweep, index)
            name = trial_id(self.job.name, index)
            yield Created(name, params, decision.until, parent.id if parent else None)
            index += 1

    def _act(self) -> None:
        runners = self._open_runners()
        free = self._sweep.parallel - sum(runner.holds_a_slot for runner in runners)
        for runner in runners:
            free -= runner.steer(slot_is_free=free > 0, retries=self._sweep.job.limits.retries)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.journal.warn(message)

    def _check_that_clones_can_differ(self) -> None:
        job, mutable = self._sweep.job, self._sweep.policy.mutable or self._sweep.space
        given = repr((job.command, job.env))
        if job.clonable and (fixed := [name for name in mutable if f"{{{name}}}" in given]):
            self.journal.warn(
                f"A clone keeps its parent's arguments, so a change of {', '.join(fixed)} has no "
                "effect unless the program rereads $CKPTORCH_PARAMS, or uses `engine: signal`."
            )

    def _check_for_lost_work(self) -> None:
        for runner in self._runners.values():
            name, stops = runner.trial.id, runner.unsaved_stops
            # Each round would begin at the first step again, and no clone would ever be made.
            if self._sweep.policy.name == "pbt" and len(stops) >= _MOST_UNSAVED_STOPS:
                raise CkptorchError(f"{name} is never saved where it stops. {stops[-1]}")
            if stops and runner.trial.is_open and not runner.trial.wants_to_run:
                self._warn_once(
                    "lost work", f"{name} stopped unsaved, and would repeat steps. {stops[-1]}"
                )

    def _check_for_silence(self) -> None:
        """While no trial has reported anything, the metric's name is probably wrong."""
        if any(trial.losses for trial in self._trials):
            return
        # Not those of an earlier allocation: the program may have been mended since.
        trials = [runner.trial for runner in self._runners.values()]
        closed = [(trial, trial.closed) for trial in trials if trial.closed]
        for trial, end in closed:
            if end.state == "completed":
                raise InputError(f"{trial.id} completed, but {self._silence(trial)}")
        if closed and len(closed) >= min(_MOST_SILENT_FAILURES, self._sweep.trials):
            trial, end = closed[0]
            said = " | ".join(last_lines(self._jobs.path(trial) / "stderr", 2))
            raise InputError(f"The first trials all failed. {trial.id}: {end.reason} {said}")
        for runner in self._runners.values():
            if runner.running_s > _SILENCE_S and not self._warned:
                silence = self._silence(runner.trial)
                self._warn_once("silence", f"{runner.trial.id} has run for a minute, and {silence}")

    def _silence(self, trial: Trial) -> str:
        metric = self._sweep.metric
        wanted = repr(metric.name) + (f" with a step {metric.step!r}" if metric.step else "")
        said = " | ".join(last_lines(self._jobs.reader(trial).path, 2)) or "nothing"
        return (
            f"no {wanted} was found in {metric.file or 'its output'}, which ends with: {said}. "
            "Check `metric`."
        )

    def _outcome(self) -> e.Ended:
        if any(t.losses and t.closed and t.closed.state != "failed" for t in self._trials):
            return e.Ended("completed", exit_code=0)
        return e.Ended("failed", "Every trial failed or was silent. See `ckptorch status TRIAL`.")


def policy_for(sweep: Sweep) -> Policy:
    settings = sweep.policy
    match settings.name:
        case "none":
            return Exhaustive(sweep.trials)
        case "median":
            return Median(sweep.trials, settings.grace_steps, settings.max_steps)
        case "asha":
            return Asha(sweep.trials, rungs(settings), settings.eta)
        case "pbt":
            return Pbt(sweep.trials, settings.interval, settings.max_steps, sweep.seed)
