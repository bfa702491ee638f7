"""Formats the status of jobs as text: one line, a block of details, or a table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ckptorch.base.processes import last_lines
from ckptorch.base.units import format_duration, format_size
from ckptorch.cli.terminal import Styled, columns, count, join, styled
from ckptorch.control.status import Status
from ckptorch.record.state import State
from ckptorch.sdk.scheduler import shown_id
from ckptorch.sweep.results import ranked

_COLOURS = {
    "running": "green",
    "completed": "green",
    "queued": "cyan",
    "paused": "yellow",
    "stopped": "yellow",
    "failed": "red",
}
_MAX_TRIALS_SHOWN = 10
_HEADINGS = ("NAME", "STATE", "ALLOC", "LEFT", "SAVED", "UNSAVED", "CPU", "MEMORY")

Row = tuple[str, object]


def scheduler_and_id(state: State) -> str:
    """Leaves out an id that is too long to type into the scheduler's own commands."""
    shown = shown_id(state.scheduler_id or "")
    return f"{state.scheduler} as {shown}" if 0 < len(shown) <= 24 else str(state.scheduler)


def headline(status: Status) -> Styled:
    where = f" on {status.host}" if status.state == "running" else ""
    return join(styled(status.name, bold=True), ": ", _state(status), where)


def outcome(status: Status) -> Styled:
    """Say how a job ended or why it stopped, and what the user can do next."""
    totals = f" after {count(status.allocations, 'allocation')}" if status.allocations else ""
    rows = [*_failure_rows(status), *_next_command_rows(status)]
    return _block(join(headline(status), totals), rows, status)


def details(status: Status) -> Styled:
    rows = [*_main_rows(status), *_settings_rows(status)]
    rows += [("warning", styled(warning, "yellow")) for warning in status.warnings]
    rows += [("directory", status.dir), *_next_command_rows(status)]
    return _block(headline(status), rows, status)


def live_summary(status: Status) -> Styled:
    """A block that is short enough to redraw below the events of a job that is being followed."""
    rows = _main_rows(status)
    rows += [("output", line) for line in last_lines(Path(status.dir, "stdout"), 1)]
    return _block(headline(status), rows, status)


def table(statuses: Sequence[Status]) -> Styled:
    names = Counter(status.name for status in statuses)
    rows = (_table_row(each, each.name if names[each.name] == 1 else each.dir) for each in statuses)
    return columns([[styled(heading, bold=True) for heading in _HEADINGS] + [""], *rows])


def count_by_state(statuses: Sequence[Status]) -> Styled:
    return join(count(len(statuses), "job"), ": ", _states(each.state for each in statuses))


def _states(states: Iterable[str]) -> Styled:
    counts = Counter(states).items()
    return join(*(styled(f"{n} {state}", _COLOURS.get(state)) for state, n in counts), by=", ")


def _block(title: Styled, facts: Sequence[Row], status: Status) -> Styled:
    """The facts under a title, and then a table of the job's workers or best trials."""
    block = join(title, *(join(f"  {label:<12}", value) for label, value in facts), by="\n")
    rows: list[Sequence[object]] = []
    if status.workers:
        rows = [("RANK", "STATE", "RESTORES", "DEATHS", "NODE")]
        rows += [(w.rank, w.state, w.restores, w.deaths, w.host or "") for w in status.workers]
    elif status.trials and status.best:
        values = [each.value for each in ranked(status.trials, "min")]
        best_first = ranked(status.trials, "min" if status.best.value == values[0] else "max")
        rows = [("TRIAL", "STATE", "STEP", "VALUE", *status.best.params)]
        rows += [
            (each.id, each.state, each.step, f"{each.value:.6g}", *each.params.values())
            for each in best_first[:_MAX_TRIALS_SHOWN]
        ]
    return join(block, *map(columns, filter(None, (rows, *_node_tables(status)))), by="\n\n")


def _node_tables(status: Status) -> Iterator[list[Sequence[object]]]:
    if status.nodes:
        nodes = [(n.host, n.role, " ".join(map(str, n.ranks))) for n in status.nodes]
        yield [("NODE", "ROLE", "RANKS"), *nodes]
    if status.cuts:
        cuts = [
            (c.number, format_size(c.logical_bytes), format_duration(c.pause_s), " ".join(c.hosts))
            for c in status.cuts
        ]
        yield [("CUT", "SIZE", "PAUSE", "NODES"), *cuts]
    if status.recoveries:
        recoveries = [
            (number, each.cut or "start", format_duration(each.seconds), each.cause)
            for number, each in enumerate(status.recoveries, 1)
        ]
        yield [("RECOVERY", "TO CUT", "TOOK", "CAUSE"), *recoveries]


def _table_row(status: Status, label: str) -> list[object]:
    saved = ""
    if status.last_checkpoint_age_s is not None and status.state != "completed":
        saved = f"{_seconds(status.last_checkpoint_age_s)} ago{', proven' * status.proven}"
    remark = ""
    if status.state == "failed":
        remark = "see status NAME" if status.exit_code is None else f"exit {status.exit_code}"
    elif status.warnings and status.state != "completed":
        remark = styled(count(len(status.warnings), "warning"), "yellow")
    return [
        label,
        _state(status),
        status.allocations,
        _seconds(status.time_left_s),
        saved,
        _seconds(status.unsaved_s),
        "" if status.cpu_percent is None else f"{status.cpu_percent:.0f}%",
        "" if status.memory_bytes is None else format_size(status.memory_bytes),
        remark,
    ]


def _state(status: Status) -> Styled:
    return styled(status.activity or status.state, _COLOURS.get(status.state))


def _main_rows(status: Status) -> list[Row]:
    return [*_failure_rows(status), *_checkpoint_rows(status), *_allocation_rows(status)]


def _failure_rows(status: Status) -> Iterator[Row]:
    if status.reason:
        yield "cause" if status.state == "failed" else "reason", status.reason
    for number, path in enumerate(status.conflicts):
        yield "" if number else "conflicts", path
    if status.exit_code:
        for number, line in enumerate(last_lines(Path(status.dir, "stderr"), 3)):
            yield "" if number else "stderr", line


def _checkpoint_rows(status: Status) -> Iterator[Row]:
    if status.state == "completed" or status.trials is not None:
        return
    if status.last_checkpoint is None:
        yield "saved", "no usable checkpoint" if status.checkpoints else "no checkpoint yet"
    else:
        proof = styled("not proven yet", "yellow")
        if status.last_proven == status.last_checkpoint:
            proof = styled("proven", "green")
        elif status.last_proven:
            proof = styled(f"{status.last_proven} is proven", "green")
        age = _seconds(status.last_checkpoint_age_s)
        yield "saved", join(f"checkpoint {status.last_checkpoint}, {age} ago; ", proof)
    if status.unsaved_s is not None:
        yield "at risk", f"{_seconds(status.unsaved_s)} of work, if the node failed now"


def _allocation_rows(status: Status) -> Iterator[Row]:
    restores = count(status.restores, "restore")
    if status.trials is not None:
        yield "trials", _states(each.state for each in status.trials) or "none yet"
        return
    if status.state != "running":
        if status.allocations:
            made = count(status.checkpoints, "checkpoint")
            yield "so far", f"{count(status.allocations, 'allocation')}, {made}, {restores}"
        return
    left = "" if status.time_left_s is None else f", {_seconds(status.time_left_s)} left"
    yield "allocation", f"number {status.allocations}{left}; {restores} so far"
    if status.cpu_percent is not None and status.memory_bytes is not None:
        yield "using", f"{status.cpu_percent:.0f}% CPU, {format_size(status.memory_bytes)}"
    if status.progress is not None:
        yield str(status.activity), f"{status.progress:.0%}"


def _settings_rows(status: Status) -> Iterator[Row]:
    if status.state in ("queued", "running"):
        if status.every_s is not None:
            yield "saves", f"every {format_duration(status.every_s)}: {status.every_reason}"
        if status.margin_s is not None:
            margin = format_duration(status.margin_s)
            yield "last save", f"{margin} before the limit: {status.margin_reason}"
    if status.engine:
        yield "engine", status.engine_reason or status.engine
    if status.scheduler:
        yield "scheduler", f"{status.scheduler} {status.scheduler_id or ''}"


def _next_command_rows(status: Status) -> list[Row]:
    return [("next", styled(status.next_command, bold=True))] if status.next_command else []


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(round(seconds))
