"""Events in words, for logs and for people who follow a job."""

from ckptorch.base.units import format_duration, format_size
from ckptorch.record import events as e

_SETBACKS: dict[e.SetbackKind, str] = {
    "save": "a checkpoint failed",
    "restore": "a restore failed",
    "damage": "a checkpoint is damaged",
    "crash": "the job crashed",
    "rehearsal": "a trial restore failed",
    "unfit": "this node cannot run the job",
}


def narrate(event: e.Event) -> str | None:
    """One line, or None for bookkeeping."""
    match event:
        case e.Began():
            return f"allocation began on {event.host}"
        case e.Started():
            return f"starting under {event.engine}: {event.why}"
        case e.Restored():
            return f"restored checkpoint {event.number} in {format_duration(event.seconds)}"
        case e.Saved():
            return (
                f"saved checkpoint {event.number}: {format_size(event.logical_bytes)}, "
                f"{format_size(event.new_bytes)} new, paused {format_duration(event.pause_s)}"
            )
        case e.Proven(how="rehearsal"):
            return f"checkpoint {event.number} is proven by a trial restore"
        case e.Condemned():
            return f"checkpoint {event.number} is marked bad"
        case e.Setback(kind="crash", worker=str(worker)):
            return f"worker {worker} died: {event.reason}"
        case e.Setback():
            whose = f"worker {event.worker}: " if event.worker else ""
            return f"{whose}{_SETBACKS[event.kind]}: {event.reason}"
        case e.Abandoned():
            return f"giving up {event.engine} and starting again on another engine: {event.reason}"
        case e.Notice():
            return f"warning: {event.message}" if event.warning else event.message
        case e.Ended(phase="queued"):
            return f"queued again: {event.reason}" if event.reason else "queued again"
        case e.Ended():
            return f"{event.phase}: {event.reason}" if event.reason else event.phase
    return None
