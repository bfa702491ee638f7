"""A sweep's allocation: reads the trials, asks the policy, records its word, and acts on that.

A decision is in the journal before anything is done about it, and every action can be repeated.
So the controller may be killed at any moment.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random

from ckptorch.base.output import last_lines
from ckptorch.control import actions
from ckptorch.control.status import glance, statuses
from ckptorch.errors import CkptorchError, InputError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.sdk.batch import Queues
from ckptorch.sdk.scheduler import Allocation
from ckptorch.supervisor import lifecycle
from ckptorch.supervisor.lifecycle import Stop
from ckptorch.supervisor.lookout import Lookout
from ckptorch.sweep import space, tpe
from ckptorch.sweep.board import Board, Change, Created, Dismissed, Trial
from ckptorch.sweep.policies import policy_for
from ckptorch.sweep.policies.base import Decision, New
from ckptorch.sweep.runner import Runner
from ckptorch.sweep.trial_jobs import TrialJobs, trial_id, trial_paths

_ERRANDS_AT_ONCE = 16
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.05, 1.0
_MARGIN_S = 10.0
_SILENCE_S = 60.0
_MOST_SILENT_FAILURES = 3
_MOST_UNSAVED_STOPS = 3


class Controller:
    def __init__(
        self,
        job: JobDirectory,
        journal: Journal,
        lease: Lease,
        lookout: Lookout,
        allocation: Allocation | None,
    ) -> None:
        assert job.spec.sweep
        self._job = job
        self._sweep = job.spec.sweep
        self._journal = journal
        self._lease = lease
        self._lookout = lookout
        self._allocation = allocation
        self._board = Board(job.path, self._sweep.metric)
        self._policy = policy_for(self._sweep)
        self._jobs = TrialJobs(job)
        self._queues = Queues()
        self._pool = ThreadPoolExecutor(_ERRANDS_AT_ONCE)
        self._runners: dict[str, Runner] = {}
        self._warned: set[str] = set()

    @property
    def _trials(self) -> list[Trial]:
        return list(self._board.trials.values())

    def run(self) -> e.Ended:
        self._journal.record(e.Advanced())
        self._check_that_clones_can_differ()
        try:
            with self._pool:
                stop = self._steer_until_stopped()
        except (CkptorchError, OSError):
            self._lease.check()
            actions.stop_all(trial_paths(self._job), "park")
            raise
        if not stop:
            return self._outcome()
        if stop == "descheduled":
            actions.stop_all(trial_paths(self._job), "cancel")
        used_s, requeues = time.monotonic() - self._lookout.began, self._allocation is not None
        return lifecycle.after_stop(
            self._journal.state, self._job.spec, stop, used_s=used_s, can_requeue=requeues
        )

    def _steer_until_stopped(self) -> Stop | None:
        seen: object = None
        while not (stop := self._stop()):
            began = time.process_time()
            self._lease.check()
            changed = self._observe()
            self._check_for_lost_work()
            parked = [(trial.is_parked, trial.is_open) for trial in self._trials]
            if changed or parked != seen:
                self._decide()
            seen = parked
            self._check_for_silence()
            self._act()
            if (
                not changed
                and all(trial.closed for trial in self._trials)
                and not self._ask_policy()
            ):
                return None
            # Quick while trials are, and never busy enough to take a core from them.
            patient_s = _SHORTEST_NAP_S + (time.monotonic() - self._lookout.began) / 2000
            self._lookout.nap(
                min(max(patient_s, 4 * (time.process_time() - began)), _LONGEST_NAP_S)
            )
        return stop

    def _stop(self) -> Stop | None:
        deadline, now = self._lookout.deadline, time.monotonic()
        is_late = deadline and now > deadline - min(_MARGIN_S, (deadline - self._lookout.began) / 4)
        return self._lookout.stop() or ("deadline" if is_late else None)

    def _open_runners(self) -> list[Runner]:
        """Every clone is made before any parent runs on, since only these may run one."""
        for trial in self._trials:
            if not trial.closed and trial.id not in self._runners:
                self._runners[trial.id] = Runner(trial, self._board, self._jobs, self._pool)
        return [runner for runner in self._runners.values() if not runner.trial.closed]

    def _observe(self) -> bool:
        due = [runner for runner in self._open_runners() if runner.needs_a_look()]
        found = statuses([glance(runner.path) for runner in due], self._queues)
        changes = [c for runner, each in zip(due, found, strict=True) for c in runner.observe(each)]
        self._board.record(changes)
        # What is written after the last round, such as the model, meets no check before a clone.
        for runner in due:
            if runner.trial.closed and (complaint := self._jobs.shared_write(runner.path)):
                self._warn_once("shared write", complaint)
        return bool(changes)

    def _decide(self) -> None:
        while decisions := self._overruns() or self._ask_policy():
            self._board.record(list(self._changes(decisions)))
        waiting = [trial for trial in self._trials if trial.is_open]
        if all(trial.is_parked and not trial.wants_to_run for trial in waiting):
            self._board.record(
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
                mutable, chance = (
                    sweep.policy.mutable or sweep.space,
                    Random(f"{sweep.seed}/{index}"),
                )
                params = space.perturb(sweep.space, parent.params, mutable, chance)
            elif sweep.sampler == "tpe":
                params = tpe.suggest(sweep, self._trials, index)
            else:
                params = space.sample(sweep, index)
            name = trial_id(self._job.name, index)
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
            self._journal.warn(message)

    def _check_that_clones_can_differ(self) -> None:
        job, mutable = self._sweep.job, self._sweep.policy.mutable or self._sweep.space
        given = repr((job.command, job.env))
        if job.clonable and (fixed := [name for name in mutable if f"{{{name}}}" in given]):
            self._journal.warn(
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
