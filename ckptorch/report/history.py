"""Works out from a job's journal where its time went."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ckptorch.control.status import ACTIVE, Status
from ckptorch.record import events as e

Use = Literal["useful", "redone", "saving", "starting", "queued", "paused"]
Fault = e.Setback | e.Condemned | e.Abandoned | e.Notice | e.Ended


@dataclass(eq=False)
class Span:
    use: Use
    start: float
    end: float
    follows: "Span | None" = None
    """For a span of work, the earlier work that it builds on."""


@dataclass
class Allocation:
    host: str
    start: float
    end: float
    waited_s: float
    checkpoints: int = 0
    ended: e.Ended | None = None


class History:
    """`spans` follow one another without a gap, from the first submission to the end or to now."""

    def __init__(self, events: Sequence[e.Event], status: Status) -> None:
        self.spans: list[Span] = []
        self.allocations: list[Allocation] = []
        self.saves: list[e.Saved] = []
        self.faults: list[Fault] = []
        self.rollbacks = [event for event in events if isinstance(event, e.RolledBack)]
        self.recoveries = [event for event in events if isinstance(event, e.Recovered)]
        self.cuts: list[tuple[e.Saved, e.Placed]] = []
        self._placed: e.Placed | None = None
        self.start = self._now = self._since = events[0].at if events else time.time()
        self._use: Use = "paused"
        self._work: Span | None = None
        self._saved_work: dict[int, Span | None] = {}
        self._allocation: Allocation | None = None
        for event in events:
            self._add(event)
        if status.state != "running":
            self._end_lost_allocation()
        if status.state in ACTIVE:
            self._now = max(self._now, time.time())
        self._switch_to("paused", self._now)
        self.end = self._now
        if status.state != "running" and status.exit_code is None:
            self._work = self._saved_work.get(status.last_checkpoint or 0)
        # All work counts as redone, except for the chain that leads to the job's present state.
        while self._work:
            self._work.use, self._work = "useful", self._work.follows

    def seconds(self, use: Use) -> float:
        return sum(span.end - span.start for span in self.spans if span.use == use)

    @property
    def allocated_s(self) -> float:
        return self.end - self.start - self.seconds("queued") - self.seconds("paused")

    def _add(self, event: e.Event) -> None:
        if isinstance(event, e.Submitted | e.Began):
            self._end_lost_allocation()
        self._now = now = max(self._now, event.at)  # The nodes' clocks may disagree.
        match event:
            case e.Submitted():
                self._switch_to("queued", now)
            case e.Began():
                waited_s = now - self._since if self._use == "queued" else 0.0
                self._allocation = Allocation(event.host, now, now, waited_s)
                self.allocations.append(self._allocation)
                self._switch_to("starting", now)
            case e.Placed():
                self._placed = event
            case e.Restoring():
                self._switch_to("starting", now)
            case e.Started() | e.Restored():
                self._switch_to("redone", now)
                number = event.number if isinstance(event, e.Restored) else 0
                self._work = self._saved_work.get(number)
            case e.Saved():
                self._add_save(event)
            case e.Ended():
                self._add_end(event)
            case e.Setback() | e.Condemned() | e.Abandoned() | e.Notice(warning=True):
                self.faults.append(event)

    def _add_save(self, saved: e.Saved) -> None:
        self.saves.append(saved)
        if self._placed:
            self.cuts.append((saved, self._placed))
        if self._allocation:
            self._allocation.checkpoints += 1
        if self._use == "redone":
            self._switch_to("saving", self._now - saved.pause_s)
            self._switch_to("redone", self._now)
        self._saved_work[saved.number] = self._work

    def _add_end(self, ended: e.Ended) -> None:
        if ended.stopped_at and self._use == "redone":
            self._use = "saving"  # The program stayed frozen after its last save.
        self._switch_to("queued" if ended.phase == "queued" else "paused", self._now)
        if self._allocation:
            self._allocation.ended, self._allocation = ended, None
        if ended.evicted or ended.phase == "failed":
            self.faults.append(ended)

    def _end_lost_allocation(self) -> None:
        """End an allocation that recorded no end, at the time of its last event."""
        if self._allocation:
            self._add_end(e.Ended("queued", "The allocation was lost.", evicted=True, at=self._now))

    def _switch_to(self, use: Use, at: float) -> None:
        at = max(at, self._since)
        if at > self._since:
            self.spans.append(span := Span(self._use, self._since, at))
            if span.use == "redone":
                span.follows, self._work = self._work, span
        if self._allocation:
            self._allocation.end = at
        self._use, self._since = use, at
