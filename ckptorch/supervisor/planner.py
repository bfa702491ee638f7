"""Keeps one allocation's plan up to date, and tells the time by it."""

import time

from ckptorch.record.events import Planned
from ckptorch.record.journal import Journal
from ckptorch.spec.model import JobSpec
from ckptorch.supervisor import timing
from ckptorch.supervisor.lifecycle import Stop
from ckptorch.supervisor.lookout import Lookout

_REVIEW_EVERY_S = 5.0


class Planner:
    """Make one when the job begins to run, and call `review` first."""

    def __init__(self, spec: JobSpec, journal: Journal, lookout: Lookout, jitter_s: float) -> None:
        self._spec = spec
        self._journal = journal
        self._lookout = lookout
        self._jitter_s = jitter_s
        self._running_since = self._last_save = self._reviewed = time.monotonic()
        self._margin_s = 0.0
        self._every_s: float | None = None

    def is_review_due(self) -> bool:
        """Often at first, when a job's memory grows fastest."""
        age_s = self._reviewed - self._running_since
        return time.monotonic() - self._reviewed > min(_REVIEW_EVERY_S, max(0.5, age_s))

    def review(self, memory_bytes: int, restart_s: float = 0.0) -> None:
        self._reviewed = now = time.monotonic()
        deadline, state = self._lookout.deadline, self._journal.state
        plan = timing.plan(
            self._spec.checkpoint,
            state,
            memory_bytes=memory_bytes,
            elapsed_s=now - self._lookout.began,
            remaining_s=deadline and deadline - now,
            jitter_s=self._jitter_s,
            restart_s=restart_s,
        )
        self._margin_s, self._every_s = plan.margin_s or 0.0, plan.every_s
        if not state.plan or _differs(plan, state.plan):
            self._journal.record(plan)

    def note_save(self) -> None:
        self._last_save = time.monotonic()

    def is_save_due(self) -> bool:
        return self._every_s is not None and time.monotonic() - self._last_save >= self._every_s

    def stop(self) -> Stop | None:
        return self._lookout.stop() or ("deadline" if self.time_left_s() == 0 else None)

    def time_left_s(self) -> float | None:
        """Until the last save has to begin."""
        stops = []
        if deadline := self._lookout.deadline:
            stops.append(timing.time_to_stop(deadline, self._margin_s, self._running_since))
        if (total_s := self._spec.limits.total_time_s) is not None:
            stops.append(self._lookout.began + total_s - self._journal.state.used_s)
        return max(min(stops) - time.monotonic(), 0) if stops else None


def _differs(new: Planned, old: Planned) -> bool:
    """By enough to be worth a line in the journal."""

    def moved(a: float | None, b: float | None) -> bool:
        return a != b if a is None or b is None else abs(a - b) > 1 + b / 4

    end, old_end = (p.remaining_s and p.at + p.remaining_s for p in (new, old))
    return (
        moved(new.margin_s, old.margin_s)
        or moved(new.every_s, old.every_s)
        or abs((end or 0) - (old_end or 0)) > 5
    )
