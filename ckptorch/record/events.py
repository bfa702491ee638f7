"""The records of a job's journal. They are stored, so a field is never renamed or removed."""

import time
from typing import Literal

from msgspec import Struct, field

FORMAT = 1

Phase = Literal["queued", "running", "paused", "completed", "failed", "cancelled", "stopped"]
SetbackKind = Literal["save", "restore", "damage", "crash", "rehearsal", "unfit"]


class _Event(Struct, frozen=True, kw_only=True, tag_field="event", tag=str.lower):
    at: float = field(default_factory=time.time)
    """For people only: no decision rests on it, since clocks get changed."""


class Submitted(_Event, frozen=True):
    """A person asked for the job to run, which forgives its earlier failures."""

    scheduler: str | None
    ticket: str


class Queued(_Event, frozen=True):
    scheduler_id: str


class Began(_Event, frozen=True):
    """An allocation took the job."""

    host: str
    scheduler_id: str | None


class Started(_Event, frozen=True):
    """The command starts from its beginning."""

    engine: str
    why: str


class Restoring(_Event, frozen=True):
    """From here on, the job's files may differ from every checkpoint."""

    number: int


class Restored(_Event, frozen=True):
    number: int
    seconds: float


class Planned(_Event, frozen=True):
    remaining_s: float | None
    margin_s: float | None
    margin_why: str
    every_s: float | None
    every_why: str


class Saved(_Event, frozen=True):
    number: int
    run_s: float
    """How long the job has run to get here, over all its allocations."""
    processes: int
    memory_bytes: int
    pause_s: float
    durable_s: float = 0.0
    logical_bytes: int = 0
    new_bytes: int = 0
    new_files: tuple[str, ...] = ()
    """Relative to the checkpoint directory."""
    members: dict[str, int] = {}
    """If workers save by themselves: the number that each has for its part of this checkpoint."""


class Proven(_Event, frozen=True):
    number: int
    how: Literal["restore", "rehearsal"]


class Condemned(_Event, frozen=True):
    number: int
    reason: str


class Removed(_Event, frozen=True):
    numbers: tuple[int, ...]


class Rewound(_Event, frozen=True):
    """The checkpoint to go on from was chosen. 0 stands for the beginning."""

    number: int


class Setback(_Event, frozen=True):
    kind: SetbackKind
    reason: str
    number: int | None = None
    worker: str | None = None
    host: str | None = None
    """If that is not the allocation's own."""


class Advanced(_Event, frozen=True):
    """Work was done that needs no checkpoint."""


class Abandoned(_Event, frozen=True):
    """The engine cannot carry this job, which starts again on another."""

    engine: str
    reason: str


class Notice(_Event, frozen=True):
    message: str
    warning: bool = True


class Answered(_Event, frozen=True):
    """The reply to a request for a checkpoint."""

    token: str
    number: int | None
    error: str | None = None


class Ended(_Event, frozen=True):
    """An allocation is over, or a job that had none was paused or cancelled."""

    phase: Phase
    reason: str | None = None
    exit_code: int | None = None
    used_s: float = 0.0
    stopped_at: int | None = None
    """The checkpoint in which the job was ended while still frozen."""
    evicted: bool = False
    keeps_ticket: bool = False
    """The scheduler may start the job again, although it is not queued."""


Event = (
    Submitted | Queued | Began | Started | Restoring | Restored | Planned | Saved | Proven
    | Condemned | Removed | Rewound | Setback | Advanced | Abandoned | Notice | Answered | Ended
)  # fmt: skip
