"""The parts of a sweep's page."""

from xml.etree.ElementTree import Element

from ckptorch.control.status import Status, TrialStatus
from ckptorch.report import charts
from ckptorch.report.markup import section, tag
from ckptorch.report.sections import legend, listing
from ckptorch.sweep.policies.asha import rungs
from ckptorch.sweep.results import Results, ranked

_STYLES = {"useful": "best", "saving": "completed", "queued": "others"}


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
            curves.append(charts.Curve(points, style, f"{name}: {_params(trial)}"))
    if not curves:
        return None
    curves.sort(key=lambda curve: -list(_STYLES).index(curve.style))
    marks = rungs(policy) if policy.name == "asha" else ()
    title = f"{results.sweep.metric.name} by {results.sweep.metric.step or 'step'}"
    return section(
        "Learning curves", tag("h3", title), charts.curves(title, curves, marks), legend(_STYLES)
    )


def _rungs(results: Results) -> Element | None:
    policy, trials = results.sweep.policy, results.board.trials.values()
    rows = []
    for rung in rungs(policy) if policy.name == "asha" else ():
        limits = [
            each.until for each in trials if each.step >= rung and (each.until or rung) >= rung
        ]
        rows.append((str(rung), str(len(limits)), str(sum(until != rung for until in limits))))
    return listing("Rungs", ("step", "trials that reached it", "promoted"), rows)


def _lineage(results: Results) -> Element | None:
    steps = results.schedule(results.best.id) if results.best else []
    rows = [(each.id, _number(each.cloned_at) or "start", _params(each)) for each in steps]
    is_pbt = results.sweep.policy.name == "pbt"
    return listing(
        "Lineage of the best trial", ("trial", "after step", "parameters"), rows * is_pbt
    )


def _leaderboard(results: Results) -> Element | None:
    trials = list(results.statuses.values())
    best_first = ranked(trials, results.sweep.metric.goal)
    rows = [
        (
            t.id,
            t.state,
            _number(t.step),
            _number(t.value),
            str(t.restores),
            t.parent or "",
            _params(t),
        )
        for t in (*best_first, *(each for each in trials if each not in best_first))
    ]
    headings = ("trial", "state", "step", "value", "restores", "parent", "parameters")
    return listing("Trials", headings, rows)


def _params(trial: TrialStatus) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial.params.items())


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:g}"
