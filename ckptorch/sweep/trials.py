"""A sweep's trials, and the log of decisions and metrics from which they follow.

The records are stored, so a field is never renamed or removed.
"""

import json
import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from ckptorch.base.durable import RecordLog
from ckptorch.record.events import Phase
from ckptorch.spec.model import Metric

FORMAT = 1
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")

Params = dict[str, str]
"""As the command gets them."""
Point = tuple[float, float]
"""A step, and the metric's value there."""


def typed(params: Params) -> dict[str, str | int | float | bool]:
    """For JSON: what reads as a number or a truth value is one."""
    return {
        name: json.loads(text) if _JSON_SCALAR.fullmatch(text) else text
        for name, text in params.items()
    }


class _Change(Struct, frozen=True, tag_field="change", tag=str.lower):
    id: str


class Created(_Change, frozen=True):
    params: Params
    until: float | None
    parent: str | None = None


class Measured(_Change, frozen=True):
    points: tuple[Point, ...]


class Allowed(_Change, frozen=True):
    """The trial may run up to this step or, with None, to its end."""

    until: float | None


class Dismissed(_Change, frozen=True):
    """The policy has stopped the trial for good."""

    reason: str


class Closed(_Change, frozen=True):
    """The trial's job has ended, or was stopped for good."""

    state: Phase
    reason: str | None
    exit_code: int | None
    restores: int


Change = Created | Measured | Allowed | Dismissed | Closed


class _Line(Struct, frozen=True):
    """One line, so that a crash keeps all of it or none."""

    changes: tuple[Change, ...]
    at: float = msgspec.field(default_factory=time.time)


@dataclass(eq=False)
class Trial:
    id: str
    params: Params = field(default_factory=dict)
    until: float | None = None
    """The step at which it has to wait, if any."""
    losses: dict[float, float] = field(default_factory=dict)
    """By step: the metric, turned so that less is better. One that is no number is infinite."""
    parent: "Trial | None" = None
    cloned_at: float | None = None
    """A clone's: the last step that it has from its parent."""
    dismissal: str | None = None
    closed: Closed | None = None
    is_paused: bool = False
    """Its job was seen paused, and all its output read. Not stored."""
    lost_work: bool = False
    """It is paused, but not in a checkpoint of its last step. Not stored."""

    @property
    def step(self) -> float:
        return max(self.losses, default=-math.inf)

    @property
    def is_out(self) -> bool:
        """It will never complete."""
        return self.closed.state != "completed" if self.closed else self.dismissal is not None

    @property
    def is_open(self) -> bool:
        return not self.closed and not self.dismissal

    @property
    def wants_to_run(self) -> bool:
        return self.is_open and (self.until is None or self.step < self.until)

    def loss_at(self, step: float) -> float | None:
        """The first from that step on: a program need not report every step."""
        first = min((each for each in self.losses if each >= step), default=None)
        return None if first is None else self.losses[first]

    def lineage(self) -> list["Trial"]:
        """Its ancestors, oldest first, and itself."""
        line = [self]
        while line[0].parent:
            line.insert(0, line[0].parent)
        return line


class SweepLog:
    """Anybody may read it. Only the holder of the sweep's lease may record."""

    def __init__(self, directory: Path, metric: Metric) -> None:
        self.trials: dict[str, Trial] = {}
        self._sign = 1 if metric.goal == "min" else -1
        self._log: RecordLog[_Line] = RecordLog(directory / "sweep.log", _Line, FORMAT)
        self._catch_up()

    def record(self, changes: Iterable[Change]) -> None:
        if batch := tuple(changes):
            self._log.append(_Line(batch))
            self._catch_up()

    def loss(self, value: float) -> float:
        return self._sign * value if math.isfinite(value) else math.inf

    def value(self, loss: float) -> float | None:
        return self._sign * loss if math.isfinite(loss) else None

    def _catch_up(self) -> None:
        for line in self._log.read_new():
            for change in line.changes:
                if isinstance(change, Created):
                    self._create(change)
                elif trial := self.trials.get(change.id):
                    self._apply(change, trial)

    def _create(self, created: Created) -> None:
        trial = self.trials[created.id] = Trial(created.id, created.params, created.until)
        if parent := self.trials.get(created.parent or ""):
            trial.parent, trial.cloned_at, trial.losses = parent, parent.step, dict(parent.losses)

    def _apply(self, change: Change, trial: Trial) -> None:
        match change:
            case Measured():
                trial.losses.update((step, self.loss(value)) for step, value in change.points)
            case Allowed():
                trial.until = change.until
            case Dismissed():
                trial.dismissal = change.reason
            case Closed():
                trial.closed = change
