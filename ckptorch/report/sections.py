"""The parts of a job's page."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from xml.etree.ElementTree import Element

from ckptorch.base.units import format_duration, format_size
from ckptorch.control.status import Status
from ckptorch.record import events as e
from ckptorch.record.narration import narrate
from ckptorch.report import charts
from ckptorch.report.charts import Mark
from ckptorch.report.history import Fault, History, Stay, Use
from ckptorch.report.markup import Child, section, table, tag
from ckptorch.spec.model import JobSpec

_USES: dict[Use, str] = {
    "useful": "useful work",
    "redone": "work lost",
    "saving": "saving",
    "starting": "starting and restoring",
    "queued": "in the queue",
    "paused": "paused",
}
_MOST_OPEN_ROWS = 15


def summary(status: Status, history: History) -> Element:
    useful_s, allocated_s = history.seconds("useful"), history.allocated_s
    figures = {
        "of the allocated time was useful": _share(useful_s, allocated_s),
        "since submission": format_duration(history.end - history.start),
        "allocations": status.allocations,
        "checkpoints": status.checkpoints,
        "restores": status.restores,
        "faults and warnings": len(history.faults),
    }
    period = f"{_date(history.start)} to {_date(history.end)} {time.strftime('%Z')}"
    return tag(
        "header",
        tag("h1", status.name),
        tag("p", tag("b", status.state), f". {status.reason or ''} ", tag("small", period)),
        tag("p", "Next: ", tag("code", status.next_command)) if status.next_command else None,
        tag(
            "div",
            *(tag("div", tag("b", str(n)), tag("small", label)) for label, n in figures.items()),
            class_="figures",
        ),
    )


def time_spent(history: History) -> Element | None:
    if not (total_s := history.end - history.start):
        return None
    spent = {use: seconds for use in _USES if (seconds := history.seconds(use))}
    labels: dict[str, str] = {
        use: f"{_USES[use]}: {format_duration(seconds)} ({_share(seconds, total_s)})"
        for use, seconds in spent.items()
    }
    bar = charts.share_bar({use: seconds / total_s for use, seconds in spent.items()})
    return section("Where the time went", bar, legend(labels))


def timeline(history: History) -> Element | None:
    if not history.spans:
        return None
    lanes: dict[str, list[Mark]] = {"waiting": [], "allocated": []}
    for span in history.spans:
        tooltip = (
            f"{_date(span.start)}: {_USES[span.use]}, {format_duration(span.end - span.start)}"
        )
        lane = lanes["waiting" if span.use in ("queued", "paused") else "allocated"]
        lane.append(Mark(span.start - history.start, span.end - history.start, span.use, tooltip))

    def instant(event: e.Event, style: str, words: str | None) -> Mark:
        at = _offset(event, history)
        return Mark(at, at, style, f"{_date(event.at)}: {words}")

    lanes["checkpoints"] = [instant(each, "saving", narrate(each)) for each in history.saves]
    lanes["faults"] = [instant(each, "fault", _describe(each)) for each in history.faults]
    return section("Timeline", charts.lanes(lanes, history.end - history.start))


def checkpoint_costs(history: History) -> Element | None:
    if not history.saves:
        return None

    def chart(
        title: str, unit: Callable[[float], str], base: int, fields: Mapping[str, str]
    ) -> Element:
        styles = dict(zip(("saving", "starting"), fields, strict=True))
        series = {
            style: [(_offset(each, history), getattr(each, field)) for each in history.saves]
            for style, field in styles.items()
        }
        plot = charts.lines(title, series, history.end - history.start, unit, base)
        key = legend({style: fields[field] for style, field in styles.items()})
        return tag("div", tag("h3", title), plot, key)

    sizes = {"logical_bytes": "whole checkpoint", "new_bytes": "newly written"}
    times = {"pause_s": "job paused", "durable_s": "until durable"}
    pair = (chart("Size", format_size, 1024, sizes), chart("Time", format_duration, 10, times))
    return section("Checkpoints", tag("div", *pair, class_="pair"))


def faults(history: History) -> Element | None:
    rows = [(_date(fault.at), _describe(fault)) for fault in history.faults]
    return listing("Faults and warnings", ("when", "what"), rows)


def workers(status: Status) -> Element | None:
    rows = [
        (str(each.rank), each.state, str(each.restores), str(each.deaths), each.host or "")
        for each in status.workers or ()
    ]
    return listing("Workers", ("rank", "state", "restores", "deaths", "node"), rows)


def allocations(history: History) -> Element | None:
    rows = [
        (
            str(number),
            _date(stay.start),
            stay.host,
            format_duration(stay.waited_s),
            format_duration(stay.end - stay.start),
            str(stay.checkpoints),
            _ending(stay),
        )
        for number, stay in enumerate(history.stays, 1)
    ]
    headings = ("number", "began", "node", "queued for", "length", "checkpoints", "end")
    return listing("Allocations", headings, rows)


def settings(spec: JobSpec, status: Status) -> Element:
    """Without `env` and `setup`, which may hold secrets: reports get passed around."""
    command = spec.command if isinstance(spec.command, str) else shlex.join(spec.command)
    rows: dict[str, Child] = {
        "command": tag("code", command),
        "workdir": spec.workdir,
        "walltime": format_duration(spec.walltime_s) if spec.walltime_s else None,
        "engine": status.engine_reason,
        "scheduler": status.scheduler,
        "directory": status.dir,
    }
    return section("Job", table((), [row for row in rows.items() if row[1] is not None]))


def listing(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Element | None:
    if not rows:
        return None
    listed = table(headings, rows)
    if len(rows) > _MOST_OPEN_ROWS:
        listed = tag("details", tag("summary", f"Show all {len(rows)}"), listed)
    return section(title, listed)


def legend(labels: Mapping[str, str]) -> Element:
    entries = (tag("span", tag("i", class_=style), label) for style, label in labels.items())
    return tag("div", *entries, class_="legend")


def _describe(fault: Fault) -> str:
    if isinstance(fault, e.Condemned):
        return f"{narrate(fault)}: {fault.reason}"
    return (fault.reason if isinstance(fault, e.Ended) else narrate(fault)) or ""


def _ending(stay: Stay) -> str:
    if not stay.ended:
        return "running"
    return stay.ended.reason or {"queued": "requeued"}.get(stay.ended.phase, stay.ended.phase)


def _offset(event: e.Event, history: History) -> float:
    return max(event.at - history.start, 0)


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole > 1e-3 else "none"


def _date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
