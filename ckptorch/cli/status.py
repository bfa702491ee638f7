from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from ckptorch import Job
from ckptorch.api.status import survey, ticks
from ckptorch.cli import views
from ckptorch.cli.arguments import is_one_job, json_option, optional_name_argument, select_jobs
from ckptorch.cli.terminal import display, join, note, say, show_json, styled
from ckptorch.cli.waiting import StateChanges, follow_job
from ckptorch.control.status import ACTIVE, Status
from ckptorch.record import index
from ckptorch.sdk.batch import Queues


@click.command()
@optional_name_argument
@json_option
@click.option("--watch", is_flag=True, help="Keep looking, until nothing is queued or running.")
def status(name: str | None, as_json: bool, watch: bool) -> None:
    """Say whether a job is safe, and how much it would lose now. Without NAME, list all jobs."""
    chosen = [] if name is None else select_jobs([name])
    one = name is not None and is_one_job([name], chosen)

    def paths() -> list[Path]:
        return chosen or index.all_jobs()

    if watch and as_json:
        _watch_as_json(paths, one=one)
    elif watch and one:
        say(views.details(follow_job(chosen[0], on_stderr=False)[0]))
    elif watch and paths():
        _watch_jobs(paths)
    elif one:
        found = Job(chosen[0]).status()
        show_json(found) if as_json else say(views.details(found))
    else:
        _list_jobs(paths(), as_json)


def _list_jobs(paths: list[Path], as_json: bool) -> None:
    found, problems = survey(paths, Queues())
    if as_json:
        show_json(found)
    elif found:
        say(views.table(found))
    elif not problems:
        note("There are no jobs. To start one: ckptorch submit -- COMMAND")
    for problem in problems:
        note(join("ckptorch: ", styled(f"one job is not listed: {problem}", "yellow")))


def _watch_jobs(paths: Callable[[], Sequence[Path]]) -> None:
    """Show changes until no job is queued or running."""
    changes = StateChanges()
    with display(on_stderr=False) as screen:
        for found, problems in _poll(paths):
            changes.show(screen, found, problems)
    say(views.table(found))


def _watch_as_json(paths: Callable[[], Sequence[Path]], *, one: bool) -> None:
    """Print a line of JSON whenever a job changes state, gets an allocation or is saved."""
    printed = None
    for found, _ in _poll(paths):
        current = [(each.dir, each.state, each.allocations, each.checkpoints) for each in found]
        if current != printed:
            show_json(found[0] if one and found else found, one_line=True)
        printed = current


def _poll(paths: Callable[[], Sequence[Path]]) -> Iterator[tuple[list[Status], list[str]]]:
    queues = Queues()
    for _ in ticks():
        found, problems = survey(paths(), queues)
        yield found, problems
        if not any(status.state in ACTIVE for status in found):
            return
