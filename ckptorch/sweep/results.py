"""How a sweep's trials stand, and which is best."""

import csv
import io
import math
from collections.abc import Sequence

from ckptorch.control.status import TrialStatus
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.sweep.trials import SweepLog, Trial, typed


class Results:
    def __init__(self, job: JobDirectory) -> None:
        assert job.spec.sweep
        self.sweep = job.spec.sweep
        self.log = SweepLog(job.path, self.sweep.metric)
        self.statuses = {name: self._status(job, each) for name, each in self.log.trials.items()}

    @property
    def best(self) -> TrialStatus | None:
        return next(iter(ranked(list(self.statuses.values()), self.sweep.metric.goal)), None)

    def curve(self, name: str) -> list[tuple[float, float | None]]:
        losses = sorted(self.log.trials[name].losses.items())
        return [(_plain(step), self.log.value(loss)) for step, loss in losses]

    def schedule(self, name: str) -> list[TrialStatus]:
        """Whose parameters the trial has trained with, from its founder's on."""
        return [self.statuses[each.id] for each in self.log.trials[name].lineage()]

    def as_json(self) -> dict[str, object]:
        best = self.best
        steps = self.schedule(best.id) if best else []
        return {
            "trials": list(self.statuses.values()),
            "best": best,
            "schedule": [
                {"id": s.id, "after_step": s.cloned_at, "params": s.params} for s in steps
            ],
            "curves": {name: self.curve(name) for name in self.statuses},
        }

    def as_csv(self) -> str:
        own = ("id", "state", "exit_code", "step", "value", "restores", "parent", "cloned_at")
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*own, *(f"params.{n}" if n in own else n for n in self.sweep.space)])
        for name, status in self.statuses.items():
            params = map(self.log.trials[name].params.get, self.sweep.space)
            writer.writerow([*(getattr(status, field) for field in own), *params])
        return text.getvalue()

    def _status(self, job: JobDirectory, trial: Trial) -> TrialStatus:
        if end := trial.closed:
            state, reason, exit_code, restores = end.state, end.reason, end.exit_code, end.restores
        else:
            own = Journal.at_a_glance(job.path.with_name(trial.id)).state
            state, reason, exit_code, restores = own.phase, own.reason, own.exit_code, own.restores
        return TrialStatus(
            id=trial.id,
            params=typed(trial.params),
            state=state,
            reason=reason,
            exit_code=exit_code,
            step=_plain(trial.step) if trial.losses else None,
            value=self.log.value(trial.losses.get(trial.step, math.inf)),
            restores=restores,
            parent=trial.parent.id if trial.parent else None,
            cloned_at=None if trial.cloned_at is None else _plain(trial.cloned_at),
        )


def ranked(trials: Sequence[TrialStatus], goal: str) -> list[TrialStatus]:
    """Best first, by the latest value. Left out are failed trials, and clones yet to report."""
    rated = [
        t for t in trials if t.value is not None and t.state != "failed" and t.step != t.cloned_at
    ]
    return sorted(rated, key=lambda trial: trial.value or 0, reverse=goal == "max")


def _plain(step: float) -> float:
    return int(step) if step == int(step) else step
