"""Following jobs: `--wait`, `status --watch`, and the wait for a save."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from ckptorch.api.status import follow, survey, ticks
from ckptorch.cli import views
from ckptorch.cli.display import Display, display
from ckptorch.cli.terminal import Styled, join, note, say, show_json, styled
from ckptorch.control.status import ACTIVE, Status
from ckptorch.record import events as e
from ckptorch.record.index import as_argument
from ckptorch.record.journal import Journal
from ckptorch.record.narration import narrate
from ckptorch.record.pulse import read_pulse
from ckptorch.sdk.batch import Queues


def wait_and_exit(paths: Sequence[Path], *, one: bool, as_json: bool) -> NoReturn:
    """Exits as the first job that did not complete."""
    try:
        found = _tell_story(paths[0]) if one else tell_changes(paths)
    except KeyboardInterrupt:
        what, name = ("The job goes", f" {as_argument(paths[0])}") if one else ("They go", "")
        note(
            f"\nStopped waiting. {what} on: `ckptorch status{name} --watch` follows again, "
            f"and `ckptorch cancel{name or ' NAME'}` stops."
        )
        raise
    note(views.outcome(found[0]) if one else views.tally(found))
    if one and found[0].state == "completed" and found[0].trials is None:
        note(f"  {'output':<12}ckptorch logs {as_argument(paths[0])}")
    if as_json:
        show_json(found[0] if one else found)
    sys.exit(next(filter(None, (status.exit_status for status in found)), 0))


def show_statuses(paths: Sequence[Path], *, one: bool) -> None:
    found = next(follow(paths))
    show_json(found[0] if one else found)


def tell_changes(paths: Sequence[Path]) -> list[Status]:
    changes = _Changes()
    with display() as screen:
        for found in follow(paths):
            changes.tell(screen, found)
    return found


def watch_job(path: Path) -> None:
    (status,) = _tell_story(path, on_stderr=False)
    say(views.details(status))


def watch_jobs(paths: Callable[[], Sequence[Path]]) -> None:
    """Until none is queued or running."""
    changes = _Changes()
    with display(on_stderr=False) as screen:
        for found, problems in _surveys(paths):
            changes.tell(screen, found, problems)
    say(views.table(found))


def watch_as_json(paths: Callable[[], Sequence[Path]], *, one: bool) -> None:
    """A line whenever a job has moved on."""
    told = None
    for found, _ in _surveys(paths):
        news = [(each.dir, each.state, each.allocations, each.checkpoints) for each in found]
        if news != told:
            show_json(found[0] if one and found else found, one_line=True)
        told = news


@contextmanager
def showing_transfers(path: Path) -> Iterator[None]:
    """A progress bar for the job's saves, while the caller waits for one."""
    done = threading.Event()

    def redraw() -> None:
        with suppress(OSError), display() as screen:
            while True:
                pulse = read_pulse(path)
                if pulse and pulse.total_bytes:
                    progress = min(pulse.done_bytes / pulse.total_bytes, 1)
                    screen.show(join(path.name, f": {pulse.activity}, {progress:.0%}"), progress)
                else:
                    screen.show(join(path.name, ": waiting for it to answer"))
                if done.wait(0.2):
                    return

    timer = threading.Timer(0.5, redraw)
    timer.start()
    try:
        yield
    finally:
        done.set()
        timer.cancel()
        timer.join()


def _surveys(paths: Callable[[], Sequence[Path]]) -> Iterator[tuple[list[Status], list[str]]]:
    queues = Queues()
    for _ in ticks():
        found, problems = survey(paths(), queues)
        yield found, problems
        if not any(status.state in ACTIVE for status in found):
            return


def _tell_story(path: Path, *, on_stderr: bool = True) -> list[Status]:
    journal = Journal(path)
    events = journal.catch_up()
    # Only from the latest submission or allocation: the rest is history.
    begins = (n for n, event in enumerate(events) if isinstance(event, e.Submitted | e.Began))
    events = events[max(begins, default=0) :]
    with display(on_stderr=on_stderr) as screen:
        for found in follow([path]):
            for event in events + journal.catch_up():
                _tell_event(event, screen)
            events = []
            screen.show(views.glimpse(found[0]), found[0].progress)
    return found


def _tell_event(event: e.Event, screen: Display) -> None:
    is_the_end = isinstance(event, e.Ended) and event.phase not in ACTIVE
    if not is_the_end and (line := narrate(event)):
        is_bad = isinstance(event, e.Setback) or (isinstance(event, e.Notice) and event.warning)
        screen.tell(_stamped(styled(line, "yellow") if is_bad else line, event.at))


class _Changes:
    """Many jobs: a line for each change of state, and a table with the busiest on top."""

    def __init__(self) -> None:
        self._states: dict[str, str] | None = None
        self._problems: set[str] = set()

    def tell(self, screen: Display, found: list[Status], problems: Sequence[str] = ()) -> None:
        for problem in sorted(set(problems) - self._problems):
            screen.tell(styled(problem, "yellow"))
        self._problems = set(problems)
        if self._states is None:
            screen.tell(_stamped(views.tally(found)))
        else:
            for status in found:
                if self._states.get(status.dir) != status.state:
                    why = f". {status.reason}" if status.reason else ""
                    screen.tell(_stamped(join(views.headline(status), why)))
        self._states = {status.dir: status.state for status in found}
        busiest = sorted(found, key=lambda each: (each.state != "running", each.state != "queued"))
        screen.show(join(views.tally(found), views.table(busiest), by="\n"))


def _stamped(line: object, at: float | None = None) -> Styled:
    return Styled(join(time.strftime("%H:%M:%S ", time.localtime(at)), line).rstrip(" "))
