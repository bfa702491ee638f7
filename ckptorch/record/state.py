"""What a journal's events add up to. Pure: no clock and no I/O."""

from msgspec import Struct

from ckptorch.record import events as e

_HISTORY = 8
_MOST_RECOVERIES = 100


class Checkpoint(Struct):
    saved: e.Saved
    proven: bool = False
    bad: str | None = None
    """Why it is not to be restored."""
    failures: int = 0
    host: str | None = None
    """Where it was saved."""
    hosts: dict[str, str] = {}
    """Where each of its parts was."""
    is_damaged: bool = False
    """It is bad only for its stored bytes, which somebody may put right."""
    blamed_host: str | None = None
    """A node that could not restore it, and was blamed for that."""


class State(Struct):
    phase: e.Phase = "paused"
    reason: str | None = None
    exit_code: int | None = None
    scheduler: str | None = None
    scheduler_id: str | None = None
    ticket: str | None = None
    host: str | None = None
    granted_bytes: int | None = None
    out_of_memory: bool = False
    """A process was killed for lack of memory as the last allocation ended."""
    engine: str | None = None
    engine_why: str | None = None
    plan: e.Planned | None = None
    warnings: list[str] = []

    allocations: int = 0
    restores: int = 0
    saves: int = 0
    interruptions: int = 0
    used_s: float = 0.0
    restore_s: float | None = None
    deaths: dict[str, int] = {}
    """By worker."""
    placed: e.Placed | None = None
    lost_hosts: list[str] = []
    """In the last allocation."""
    recoveries: list[e.Recovered] = []
    """The latest."""

    checkpoints: dict[int, Checkpoint] = {}
    """Those that are kept, by number."""
    history: list[e.Saved] = []
    """The first save, which stored everything, and the latest few."""
    last_number: int = 0
    has_saved_work: bool = False
    rewound_to: int | None = None
    undisturbed: int | None = None
    """The checkpoint since which the job has certainly not run."""
    conflicts: tuple[str, ...] = ()
    settled: e.Settled | None = None
    """It holds for one restore."""

    # Counted since a person last submitted or resumed the job.
    fruitless_allocations: int = 0
    """Allocations in a row that saved nothing, the current one included."""
    restarts: int = 0
    crashes: int = 0
    unfit_hosts: list[str] = []
    refusals: list[str] = []
    """The host of each allocation that was unfit, since the job last made progress."""
    abandoned_engines: list[str] = []

    def good(self) -> list[int]:
        return sorted(number for number, kept in self.checkpoints.items() if not kept.bad)

    def needs_more_memory(self) -> bool:
        return self.out_of_memory and self.phase != "completed"

    def least_used_s(self) -> float:
        """An allocation that was killed left no account of its time, but its checkpoints did."""
        was_killed = self.phase == "running" and self.history
        return max(self.used_s, self.history[-1].run_s) if was_killed else self.used_s

    def apply(self, event: e.Event) -> None:
        match event:
            case e.Submitted():
                self.conflicts, self.out_of_memory = (), False
                self._reset_failures()
                self.phase, self.reason, self.exit_code = "queued", None, None
                self.scheduler, self.scheduler_id, self.ticket = event.scheduler, None, event.ticket
            case e.Queued():
                self.scheduler_id = event.scheduler_id
            case e.Began():
                self.used_s = self.least_used_s()
                self.interruptions += self.phase == "running"
                self.phase, self.reason, self.plan = "running", None, None
                self.host, self.scheduler_id = event.host, event.scheduler_id
                self.granted_bytes, self.lost_hosts = event.memory_bytes, []
                self.allocations += 1
                self.fruitless_allocations += 1
                self._reconsider_damage()
            case e.Started():
                self.engine, self.engine_why = event.engine, event.why
            case e.Restoring():
                self.undisturbed = None
            case e.Restored():
                self.restores += 1
                self.restore_s, self.settled = event.seconds, None
            case e.Placed():
                self.placed = event
            case e.Recovered():
                self.recoveries = [*self.recoveries, event][-_MOST_RECOVERIES:]
            case e.Settled():
                self.settled = event
            case e.Planned():
                self.plan = event
            case e.Saved():
                self._add(event)
            case e.Proven() if event.number in self.checkpoints:
                self.checkpoints[event.number].proven = True
            case e.Condemned() if event.number in self.checkpoints:
                kept = self.checkpoints[event.number]
                kept.bad = event.reason
                self.unfit_hosts = [host for host in self.unfit_hosts if host != kept.blamed_host]
            case e.Removed():
                for number in event.numbers:
                    self.checkpoints.pop(number, None)
            case e.Rewound(number=None):
                self.rewound_to = None
            case e.Rewound(number=0):
                self.rewound_to, self.has_saved_work = 0, False
            case e.Advanced():
                self.fruitless_allocations, self.refusals = 0, []
            case e.Rewound(number=int(number)) if number in self.checkpoints:
                kept = self.checkpoints[number]
                kept.bad, kept.is_damaged = None, False
                self.rewound_to = number
            case e.Setback():
                self._count(event)
            case e.Abandoned():
                self._abandon(event)
            case e.Notice(warning=True) if event.message not in self.warnings:
                self.warnings = [*self.warnings, event.message][-_HISTORY:]
            case e.Ended():
                self._end(event)

    def _reset_failures(self) -> None:
        self.fruitless_allocations = self.restarts = self.crashes = 0
        self.unfit_hosts, self.refusals, self.abandoned_engines = [], [], []
        for kept in self.checkpoints.values():
            kept.failures = 0

    def _reconsider_damage(self) -> None:
        """Each allocation tries the newest damaged ones again. A restore verifies every byte."""
        for _, kept in sorted(self.checkpoints.items(), reverse=True):
            if not kept.is_damaged:
                break
            kept.bad, kept.is_damaged = None, False

    def _add(self, saved: e.Saved) -> None:
        hosts = self.placed.hosts if self.placed else {}
        self.checkpoints[saved.number] = Checkpoint(saved, host=self.host, hosts=hosts)
        self.history = [*self.history[:1], *self.history[1:][-_HISTORY:], saved]
        self.last_number = max(self.last_number, saved.number)
        self.saves += 1
        self.has_saved_work = True
        self.rewound_to = self.settled = None
        self.fruitless_allocations, self.refusals = 0, []

    def _count(self, setback: e.Setback) -> None:
        kept = self.checkpoints.get(setback.number or 0)
        if setback.kind == "unfit":
            host = setback.host or self.host or ""
            self.unfit_hosts = list(dict.fromkeys([*self.unfit_hosts, host]))
            self.refusals.append(host)
            self.fruitless_allocations = max(self.fruitless_allocations - 1, 0)
            if kept and kept.failures:
                kept.failures, kept.blamed_host = 0, host
        elif setback.kind == "lost":
            self.lost_hosts.append(setback.host or "")
            self.interruptions += 1
        elif setback.kind == "damage" and kept:
            kept.is_damaged = True
        elif setback.kind in ("restore", "crash"):
            self.crashes += setback.kind == "crash"
            if setback.worker and setback.kind == "crash":
                self.deaths[setback.worker] = self.deaths.get(setback.worker, 0) + 1
            if kept:
                kept.failures += 1
            else:
                self.restarts += 1

    def _abandon(self, event: e.Abandoned) -> None:
        self.abandoned_engines.append(event.engine)
        for kept in self.checkpoints.values():
            kept.bad = kept.bad or f"{event.engine} was given up: {event.reason}"
            kept.is_damaged = False
        self.has_saved_work, self.history = False, []
        self.restarts = self.crashes = 0

    def _end(self, event: e.Ended) -> None:
        self.phase, self.reason, self.exit_code = event.phase, event.reason, event.exit_code
        self.used_s += event.used_s
        self.conflicts, self.out_of_memory = event.conflicts, event.out_of_memory
        self.settled = self.settled if event.phase == "queued" else None
        self.undisturbed = event.stopped_at or self.undisturbed
        if event.evicted:  # Not the job's fault, and likely to pass.
            self.interruptions += 1
            self.fruitless_allocations = max(self.fruitless_allocations - 1, 0)
        if event.phase != "queued" and not event.keeps_ticket:
            self.ticket = None
