"""The records of a job's journal. They are stored, so a field is never renamed or removed."""

import time
from typing import Any, Literal

from msgspec import Struct, field

from ckptorch.base.units import format_duration, format_size

FORMAT = 1
BEGAN = "allocation began on"
"""With these words, the part of each allocation begins in the job's log."""

Phase = Literal["queued", "running", "paused", "completed", "failed", "cancelled", "stopped"]
SetbackKind = Literal["save", "restore", "damage", "crash", "rehearsal", "unfit", "lost"]


class _Event(Struct, frozen=True, kw_only=True, tag_field="event", tag=str.lower):
    at: float = field(default_factory=time.time)
    """For people only: no decision rests on it, since clocks get changed."""


class Submitted(_Event, frozen=True):
    """A person asked for the job to run, which resets the count of its failures."""

    scheduler: str | None
    ticket: str


class Queued(_Event, frozen=True):
    scheduler_id: str


class Changed(_Event, frozen=True):
    """A person changed these settings. The keys are dotted, and end in their unit."""

    before: dict[str, Any]
    after: dict[str, Any]

    def describe(self) -> str:
        return ", ".join(_describe_change(k, self.before[k], self.after[k]) for k in self.after)


class Began(_Event, frozen=True):
    """An allocation took the job."""

    host: str
    scheduler_id: str | None
    memory_bytes: int | None = None
    """What the scheduler has granted on this node."""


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


class Placed(_Event, frozen=True):
    """Where the parts of a group on several nodes are about to be launched."""

    hosts: dict[str, str]
    """By part."""
    spare: tuple[str, ...]


class Recovered(_Event, frozen=True):
    """A group on several nodes runs again, in the same allocation."""

    cause: str
    number: int | None
    """None if there was no checkpoint yet."""
    seconds: float
    read_store: tuple[str, ...]
    """The nodes that had no copy of their own."""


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
    """If workers or nodes are saved apart: the number that each has for its share of this."""


class Proven(_Event, frozen=True):
    number: int
    how: Literal["restore", "rehearsal"]


class Condemned(_Event, frozen=True):
    """A checkpoint is marked bad."""

    number: int
    reason: str


class Removed(_Event, frozen=True):
    numbers: tuple[int, ...]


class Rewound(_Event, frozen=True):
    """The checkpoint to go on from was chosen. 0 is the beginning, and None undoes the choice."""

    number: int | None


class Settled(_Event, frozen=True):
    """The user chose what the next restore does with files that somebody else has changed."""

    choice: Literal["keep", "roll-back"]


class RolledBack(_Event, frozen=True):
    """The files that a rollback touched, and those that it left because others changed them."""

    undone: tuple[str, ...]
    kept: tuple[str, ...]
    unlisted: int = 0
    """How many more there were than these lists have room for."""
    aside: str | None = None
    """The folder that has whatever was displaced."""


class Setback(_Event, frozen=True):
    """Something failed. The retry policy counts these."""

    kind: SetbackKind
    reason: str
    number: int | None = None
    worker: str | None = None
    host: str | None = None
    """If that is not the allocation's own."""
    is_refused: bool = False
    """The job held something that its engine is known not to save."""
    out_of_memory: bool = False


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
    conflicts: tuple[str, ...] = ()
    """The files for which it is paused."""
    out_of_memory: bool = False


Event = (
    Submitted | Queued | Began | Started | Restoring | Restored | Planned | Saved | Proven
    | Condemned | Removed | Rewound | Setback | Advanced | Abandoned | Notice | Answered | Ended
    | Settled | RolledBack | Changed | Placed | Recovered
)  # fmt: skip


_SETBACKS: dict[SetbackKind, str] = {
    "save": "a checkpoint failed",
    "restore": "a restore failed",
    "damage": "a checkpoint is damaged",
    "crash": "the job crashed",
    "rehearsal": "a trial restore failed",
    "unfit": "this node cannot run the job",
}


def _describe_change(key: str, *values: object) -> str:
    def shown(value: object) -> str:
        if isinstance(value, int | float) and key.endswith(("_s", "_bytes")):
            return format_duration(value) if key.endswith("_s") else format_size(value)
        return " ".join(value) if value and isinstance(value, list) else str(value)

    name = key if ".env." in f".{key}" else key.removesuffix("_s").removesuffix("_bytes")
    before, after = ("unset" if value in (None, []) else shown(value) for value in values)
    return f"{name} from {before} to {after}"


def narrate(event: Event) -> str | None:
    """The event in words, for logs and for people who follow a job. None for bookkeeping."""
    match event:
        case Changed():
            return f"changed {event.describe()}"
        case Began():
            return f"{BEGAN} {event.host}"
        case Started():
            return f"starting under {event.engine}: {event.why}"
        case Restored():
            return f"restored checkpoint {event.number} in {format_duration(event.seconds)}"
        case Placed():
            hosts = list(event.hosts.values())
            sharing = ", where some workers share their cores" * (len({*hosts}) < len(hosts))
            return f"launching on {', '.join(dict.fromkeys(hosts))}{sharing}"
        case Recovered():
            return f"recovered in {format_duration(event.seconds)}"
        case Saved():
            return (
                f"saved checkpoint {event.number}: {format_size(event.logical_bytes)}, "
                f"{format_size(event.new_bytes)} new, paused {format_duration(event.pause_s)}"
            )
        case RolledBack():
            parts = {
                "rolled back": ", ".join(event.undone),
                "left as somebody else changed them": ", ".join(event.kept),
                "files not listed here": event.unlisted,
                "what that displaced is kept in": event.aside,
            }
            return "; ".join(f"{words}: {value}" for words, value in parts.items() if value)
        case Proven(how="rehearsal"):
            return f"checkpoint {event.number} is proven by a trial restore"
        case Condemned():
            return f"checkpoint {event.number} is marked bad"
        case Setback(out_of_memory=True):
            who = f"worker {event.worker}" if event.worker else "the job"
            return f"{who} ran out of memory: {event.reason}"
        case Setback(kind="lost"):
            return f"node {event.host} was lost: {event.reason}"
        case Setback(kind="crash", worker=str(worker)):
            return f"worker {worker} died: {event.reason}"
        case Setback():
            whose = f"node {event.host}: " if event.host else ""
            whose = f"worker {event.worker}: " if event.worker else whose
            return f"{whose}{_SETBACKS[event.kind]}: {event.reason}"
        case Abandoned():
            return f"giving up {event.engine} and starting again on another engine: {event.reason}"
        case Notice():
            return f"warning: {event.message}" if event.warning else event.message
        case Ended(phase="queued"):
            return f"queued again: {event.reason}" if event.reason else "queued again"
        case Ended():
            return f"{event.phase}: {event.reason}" if event.reason else event.phase
    return None
