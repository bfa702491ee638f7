"""The sections of a job's page and of a sweep's. A section is None if it has nothing to show."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from xml.etree.ElementTree import Element

from ckptorch.base.units import format_duration, format_size
from ckptorch.control.status import Status, TrialStatus
from ckptorch.record import events as e
from ckptorch.record.events import narrate
from ckptorch.report import markup
from ckptorch.report.history import Allocation, Fault, History, Use
from ckptorch.report.markup import Child, Mark, section, table, tag
from ckptorch.spec.model import JobSpec
from ckptorch.sweep.policies.asha import rungs
from ckptorch.sweep.results import Results, ranked

_LABELS: dict[Use, str] = {
    "useful": "useful work",
    "redone": "work lost",
    "saving": "saving",
    "starting": "starting and restoring",
    "queued": "in the queue",
    "paused": "paused",
}
_CURVE_LABELS = {"useful": "best", "saving": "completed", "queued": "others"}
_MAX_UNFOLDED_ROWS = 15


def job_sections(spec: JobSpec, status: Status, history: History) -> list[Element | None]:
    return [
        _summary(status, history),
        _time_spent(history),
        _timeline(history),
        _checkpoint_costs(history),
        _workers(status),
        _nodes(status),
        _cuts(history),
        _recoveries(history),
        _faults(history),
        _files(status, history),
        _allocations(history),
        _settings(spec, status),
    ]


def sweep_sections(status: Status, results: Results) -> list[Element | None]:
    best, metric = results.best, results.sweep.metric
    verdict = (
        f"Best: {best.id}, with {metric.name} {best.value:g} ({_params(best)})." if best else ""
    )
    header = tag(
        "header",
        tag("h1", status.name),
        tag("p", tag("b", status.state), f". {status.reason or ''}"),
        tag("p", f"{len(results.statuses)} trials, policy {results.sweep.policy.name}. {verdict}"),
    )
    return [header, _curves(results), _rungs(results), _lineage(results), _leaderboard(results)]


def _summary(status: Status, history: History) -> Element:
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


def _time_spent(history: History) -> Element | None:
    if not (total_s := history.end - history.start):
        return None
    spent = {use: seconds for use in _LABELS if (seconds := history.seconds(use))}
    labels: dict[str, str] = {
        use: f"{_LABELS[use]}: {format_duration(seconds)} ({_share(seconds, total_s)})"
        for use, seconds in spent.items()
    }
    bar = markup.share_bar({use: seconds / total_s for use, seconds in spent.items()})
    return section("Where the time went", bar, _legend(labels))


def _timeline(history: History) -> Element | None:
    if not history.spans:
        return None
    lanes: dict[str, list[Mark]] = {"waiting": [], "allocated": []}
    for span in history.spans:
        tooltip = (
            f"{_date(span.start)}: {_LABELS[span.use]}, {format_duration(span.end - span.start)}"
        )
        lane = lanes["waiting" if span.use in ("queued", "paused") else "allocated"]
        lane.append(Mark(span.start - history.start, span.end - history.start, span.use, tooltip))

    def instant(event: e.Event, style: str, words: str | None) -> Mark:
        at = _offset(event, history)
        return Mark(at, at, style, f"{_date(event.at)}: {words}")

    lanes["checkpoints"] = [instant(each, "saving", narrate(each)) for each in history.saves]
    lanes["faults"] = [instant(each, "fault", _describe(each)) for each in history.faults]
    return section("Timeline", markup.timeline_chart(lanes, history.end - history.start))


def _checkpoint_costs(history: History) -> Element | None:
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
        plot = markup.time_chart(title, series, history.end - history.start, unit, base)
        key = _legend({style: fields[field] for style, field in styles.items()})
        return tag("div", tag("h3", title), plot, key)

    sizes = {"logical_bytes": "whole checkpoint", "new_bytes": "newly written"}
    times = {"pause_s": "job paused", "durable_s": "until durable"}
    pair = (chart("Size", format_size, 1024, sizes), chart("Time", format_duration, 10, times))
    return section("Checkpoints", tag("div", *pair, class_="pair"))


def _faults(history: History) -> Element | None:
    rows = [(_date(fault.at), _describe(fault)) for fault in history.faults]
    return _listing("Faults and warnings", ("when", "what"), rows)


def _files(status: Status, history: History) -> Element | None:
    rows = []
    for each in history.rollbacks:
        when, undone = _date(each.at), "rolled back"
        if each.aside:
            undone += f"; see {each.aside}"
        rows += [(when, path, undone) for path in each.undone]
        rows += [(when, path, "left as somebody else changed it") for path in each.kept]
        if each.unlisted:
            rows.append((when, f"{each.unlisted} more", ""))
    rows += [("now", path, "in conflict") for path in status.conflicts]
    return _listing("Files at restores", ("when", "file", "what"), rows)


def _workers(status: Status) -> Element | None:
    rows = [
        (str(each.rank), each.state, str(each.restores), str(each.deaths), each.host or "")
        for each in status.workers or ()
    ]
    return _listing("Workers", ("rank", "state", "restores", "deaths", "node"), rows)


def _nodes(status: Status) -> Element | None:
    rows = [(each.host, each.role, " ".join(map(str, each.ranks))) for each in status.nodes or ()]
    return _listing("Nodes", ("node", "role", "ranks"), rows)


def _cuts(history: History) -> Element | None:
    rows = [
        (
            str(saved.number),
            _date(saved.at),
            " ".join(dict.fromkeys(placed.hosts.values())),
            format_size(saved.logical_bytes),
            format_duration(saved.pause_s),
            format_duration(saved.durable_s),
        )
        for saved, placed in history.cuts
    ]
    return _listing("Cuts", ("cut", "when", "nodes", "size", "paused", "until durable"), rows)


def _recoveries(history: History) -> Element | None:
    rows = [
        (
            _date(each.at),
            each.cause,
            f"cut {each.number}" if each.number else "the start",
            format_duration(each.seconds),
            " ".join(each.read_store) or "no node",
        )
        for each in history.recoveries
    ]
    headings = ("when", "cause", "back to", "took", "read the shared store")
    return _listing("Recoveries", headings, rows)


def _allocations(history: History) -> Element | None:
    rows = [
        (
            str(number),
            _date(allocation.start),
            allocation.host,
            format_duration(allocation.waited_s),
            format_duration(allocation.end - allocation.start),
            str(allocation.checkpoints),
            _ending(allocation),
        )
        for number, allocation in enumerate(history.allocations, 1)
    ]
    headings = ("number", "began", "node", "queued for", "length", "checkpoints", "end")
    return _listing("Allocations", headings, rows)


def _settings(spec: JobSpec, status: Status) -> Element:
    """Leaves out `env` and `setup`, which may hold secrets, because people share reports."""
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


def _listing(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Element | None:
    if not rows:
        return None
    listed = table(headings, rows)
    if len(rows) > _MAX_UNFOLDED_ROWS:
        listed = tag("details", tag("summary", f"Show all {len(rows)}"), listed)
    return section(title, listed)


def _legend(labels: Mapping[str, str]) -> Element:
    entries = (tag("span", tag("i", class_=style), label) for style, label in labels.items())
    return tag("div", *entries, class_="legend")


def _describe(fault: Fault) -> str:
    if isinstance(fault, e.Condemned):
        return f"{narrate(fault)}: {fault.reason}"
    return (fault.reason if isinstance(fault, e.Ended) else narrate(fault)) or ""


def _ending(allocation: Allocation) -> str:
    if not allocation.ended:
        return "running"
    return allocation.ended.reason or {"queued": "requeued"}.get(
        allocation.ended.phase, allocation.ended.phase
    )


def _offset(event: e.Event, history: History) -> float:
    return max(event.at - history.start, 0)


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole > 1e-3 else "none"


def _date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def _curves(results: Results) -> Element | None:
    best, policy = results.best, results.sweep.policy
    curves = []
    for name, trial in results.statuses.items():
        points = [(step, value) for step, value in results.curve(name) if value is not None]
        style = "saving" if trial.state == "completed" else "queued"
        if trial == best:
            style = "useful"
        elif trial.cloned_at is not None:  # What came before is its parent's curve.
            points = [point for point in points if point[0] >= trial.cloned_at]
        if points:
            curves.append(markup.Curve(points, style, f"{name}: {_params(trial)}"))
    if not curves:
        return None
    curves.sort(key=lambda curve: -list(_CURVE_LABELS).index(curve.style))
    marks = rungs(policy) if policy.name == "asha" else ()
    title = f"{results.sweep.metric.name} by {results.sweep.metric.step or 'step'}"
    return section(
        "Learning curves",
        tag("h3", title),
        markup.step_chart(title, curves, marks),
        _legend(_CURVE_LABELS),
    )


def _rungs(results: Results) -> Element | None:
    policy, trials = results.sweep.policy, results.log.trials.values()
    rows = []
    for rung in rungs(policy) if policy.name == "asha" else ():
        limits = [
            each.until for each in trials if each.step >= rung and (each.until or rung) >= rung
        ]
        rows.append((str(rung), str(len(limits)), str(sum(until != rung for until in limits))))
    return _listing("Rungs", ("step", "trials that reached it", "promoted"), rows)


def _lineage(results: Results) -> Element | None:
    if results.sweep.policy.name != "pbt" or not results.best:
        return None
    steps = results.schedule(results.best.id)
    rows = [(each.id, _number(each.cloned_at) or "start", _params(each)) for each in steps]
    return _listing("Lineage of the best trial", ("trial", "after step", "parameters"), rows)


def _leaderboard(results: Results) -> Element | None:
    trials = list(results.statuses.values())
    best_first = ranked(trials, results.sweep.metric.goal)
    rows = [
        (
            trial.id,
            trial.state,
            _number(trial.step),
            _number(trial.value),
            str(trial.restores),
            trial.parent or "",
            _params(trial),
        )
        for trial in (*best_first, *(each for each in trials if each not in best_first))
    ]
    headings = ("trial", "state", "step", "value", "restores", "parent", "parameters")
    return _listing("Trials", headings, rows)


def _params(trial: TrialStatus) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial.params.items())


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:g}"
