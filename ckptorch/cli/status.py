from collections.abc import Iterator

import click

from ckptorch import Job
from ckptorch.api.status import survey, until_idle
from ckptorch.cli import views
from ckptorch.cli.arguments import is_one_job, json_option, optional_name_argument, select_jobs
from ckptorch.cli.terminal import display, join, note, say, show_json, styled
from ckptorch.cli.waiting import StateChanges, follow_job
from ckptorch.control.status import Status
from ckptorch.record import index


@click.command()
@optional_name_argument
@json_option
@click.option("--watch", is_flag=True, help="Keep looking, until nothing is queued or running.")
def status(name: str | None, as_json: bool, watch: bool) -> None:
    """Say whether a job is safe, and how much it would lose now. Without NAME, list all jobs."""
    chosen = [] if name is None else select_jobs([name])
    one = name is not None and is_one_job([name], chosen)
    problems: list[str] = []
    looks = until_idle(lambda queues: survey(chosen or index.all_jobs(), problems, queues))
    if watch and as_json:
        _watch_as_json(looks, one=one)
    elif watch and one:
        say(views.details(follow_job(chosen[0], on_stderr=False)[0]))
    elif watch and (chosen or index.all_jobs()):
        changes = StateChanges()
        with display(on_stderr=False) as screen:
            for found in looks:
                changes.show(screen, found, problems)
        say(views.table(found))
    elif one:
        job = Job(chosen[0]).status()
        show_json(job) if as_json else say(views.details(job))
    else:
        _list_jobs(next(looks), problems, as_json)


def _list_jobs(found: list[Status], problems: list[str], as_json: bool) -> None:
    if as_json:
        show_json(found)
    elif found:
        say(views.table(found))
    elif not problems:
        note("There are no jobs. To start one: ckptorch submit -- COMMAND")
    for problem in problems:
        note(join("ckptorch: ", styled(f"one job is not listed: {problem}", "yellow")))


def _watch_as_json(looks: Iterator[list[Status]], *, one: bool) -> None:
    """Print a line of JSON whenever a job changes state, gets an allocation or is saved."""
    printed = None
    for found in looks:
        current = [(each.dir, each.state, each.allocations, each.checkpoints) for each in found]
        if current != printed:
            show_json(found[0] if one and found else found, one_line=True)
        printed = current
