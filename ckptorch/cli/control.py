"""`checkpoint`, `pause`, `resume`, `cancel` and `rm`."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import click

from ckptorch import Job, Status
from ckptorch.cli import views
from ckptorch.cli.following import show_statuses, showing_transfers, wait_and_exit
from ckptorch.cli.options import (
    is_one_job,
    json_option,
    name_argument,
    names_argument,
    select_job,
    select_jobs,
    wait_option,
)
from ckptorch.cli.terminal import count, is_terminal, join, note, say, show_json
from ckptorch.control.actions import ON_REQUEST
from ckptorch.control.status import glance
from ckptorch.errors import CkptorchError, InputError
from ckptorch.record.lease import current_owner

T = TypeVar("T")


@click.command()
@name_argument
@json_option
def checkpoint(name: str, as_json: bool) -> None:
    """Save a running job now. Prints the checkpoint's number once it is durable."""
    job = Job(select_job(name))
    with showing_transfers(job.directory):
        number = job.checkpoint()
    if as_json:
        show_json({"number": number})
    else:
        say(f"{job.name}: saved checkpoint {number}" if is_terminal(sys.stdout) else number)


@click.command()
@names_argument
@json_option
def pause(names: tuple[str, ...], as_json: bool) -> None:
    """Save jobs, stop them, and give up their allocations. `resume` goes on from there."""
    _stop(names, Job.pause, as_json)


@click.command()
@names_argument
@json_option
def cancel(names: tuple[str, ...], as_json: bool) -> None:
    """Stop jobs at once, without saving. Their earlier checkpoints stay."""
    _stop(names, Job.cancel, as_json)


@click.command()
@names_argument
@click.option("--from", "number", metavar="N", type=int, help="Go on from checkpoint N.")
@wait_option
@json_option
def resume(names: tuple[str, ...], number: int | None, wait: bool, as_json: bool) -> None:
    """Queue jobs again, to go on from their last good checkpoints."""
    paths = select_jobs(names)
    one = is_one_job(names, paths)
    if number is not None and not one:
        raise InputError("--from takes one job, since each has checkpoints of its own.")

    def resume_one(name: str) -> None:
        chosen = select_jobs([name])
        if is_one_job([name], chosen):
            Job(chosen[0]).resume(number)
            note(f"Resumed {chosen[0].name} on {views.whereabouts(glance(chosen[0])[1].state)}.")
        else:
            _resume_array(chosen)

    _for_each(dict.fromkeys(names), resume_one)
    if wait:
        wait_and_exit(paths, one=one, as_json=as_json)
    if as_json:
        show_statuses(paths, one=one)


@click.command()
@names_argument
def rm(names: tuple[str, ...]) -> None:
    """Delete jobs' records, logs and checkpoints. The files that they wrote stay."""

    def remove(path: Path) -> None:
        Job(path).remove()
        note(f"Removed {path.name}.")

    _for_each(select_jobs(names), remove)


def _resume_array(paths: list[Path]) -> None:
    from ckptorch.api.arrays import resume_tasks

    resumed = len(resume_tasks([Job(path) for path in paths]))
    if not resumed:
        raise InputError(
            f"Every task of {paths[0].stem!r} has ended, or is queued or running. "
            "To try one again that has failed, name it."
        )
    rest = " The others have ended, or are queued or running." if resumed < len(paths) else ""
    note(f"Resumed {resumed} of {count(len(paths), 'job')}.{rest}")


def _stop(names: tuple[str, ...], action: Callable[[Job], Status], as_json: bool) -> None:
    paths = select_jobs(names)
    one = is_one_job(names, paths)

    def stop(path: Path) -> None:
        before = glance(path)[1].state.phase
        with showing_transfers(path):
            status = action(Job(path))
        remark = " already" if status.state == before else ""
        if status.state in ("paused", "cancelled") and status.last_checkpoint:
            remark += f"; `resume` goes on from checkpoint {status.last_checkpoint}"
        if before == "running" and status.reason not in (None, *ON_REQUEST.values()):
            remark += f". {status.reason}"
        note(join(views.headline(status), remark))

    # The queued first, or each would start in the place that a running one has just left.
    running = set(filter(current_owner, paths))
    try:
        _for_each(sorted(paths, key=running.__contains__), stop)
    except KeyboardInterrupt:
        note("\nStopped waiting. A running job that was asked to stop still will.")
        raise
    if as_json:
        show_statuses(paths, one=one)


def _for_each(jobs: Iterable[T], action: Callable[[T], None]) -> None:
    """One job's error does not keep the others from their turn."""
    worst = 0
    for job in jobs:
        try:
            action(job)
        except CkptorchError as error:
            note(f"ckptorch: {error}")
            worst = max(worst, error.exit_status)
    if worst:
        sys.exit(worst)
