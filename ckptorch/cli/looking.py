"""`status`, `logs`, `checkpoints`, `verify` and `report`. None of them changes a job."""

import sys
import time
from pathlib import Path

import click

from ckptorch import Job
from ckptorch.api.status import follow, survey
from ckptorch.base.output import Follower
from ckptorch.base.units import format_duration, format_size
from ckptorch.cli import following, views
from ckptorch.cli.options import (
    is_one_job,
    json_option,
    name_argument,
    optional_name_argument,
    select_job,
    select_jobs,
)
from ckptorch.cli.terminal import columns, count, join, note, say, show_json, styled
from ckptorch.control.status import open_job
from ckptorch.errors import DamagedError, InputError
from ckptorch.record import index, worker_layout
from ckptorch.record.index import as_argument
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
        following.watch_as_json(paths, one=one)
    elif watch and one:
        following.watch_job(chosen[0])
    elif watch and paths():
        following.watch_jobs(paths)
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


@click.command()
@name_argument
@click.option("--stderr", is_flag=True, help="Print its stderr instead of its stdout.")
@click.option("-f", "--follow", "keep_on", is_flag=True, help="Go on until the job ends or stops.")
@click.option("--rank", metavar="N", help="Of this worker, or of `leader`.  [default: 0]")
def logs(name: str, stderr: bool, keep_on: bool, rank: str | None) -> None:
    """Print the job's own output, byte for byte, and nothing else."""
    job = open_job(select_job(name))
    path = job.stderr if stderr else job.stdout
    if rank is not None:
        if rank not in (worker_layout.members(job.spec.workers) if job.spec.workers else ()):
            raise InputError(f"{job.name!r} has no worker {rank}. `ckptorch status` lists them.")
        path = worker_layout.member_directory(job.path, rank) / path.name
    follower = Follower(path, sys.stdout.buffer)
    follower.copy_new()
    if keep_on:
        for _ in follow([job.path]):
            follower.copy_new()


@click.command()
@name_argument
@json_option
def checkpoints(name: str, as_json: bool) -> None:
    """List the checkpoints that a job keeps, oldest first."""
    job = Job(select_job(name))
    kept = job.checkpoints()
    if as_json:
        show_json(kept)
        return
    if not kept:
        note(f"{job.name} has no checkpoints.")
        return
    headings = ("NUMBER", "MADE", "STATE", "SIZE", "NEW", "PAUSE", "DURABLE")
    rows = [
        (
            each.number,
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.created)),
            styled("bad", "red") if each.state == "bad" else f"good{', proven' * each.proven}",
            format_size(each.logical_bytes),
            format_size(each.new_bytes),
            format_duration(each.pause_s),
            format_duration(each.durable_s),
        )
        for each in kept
    ]
    say(columns([[styled(heading, bold=True) for heading in headings], *rows]))
    for each in kept:
        if each.reason:
            retry = f"ckptorch resume {as_argument(job.directory)} --from {each.number}"
            say(f"{each.number} is bad: {each.reason}\n  To try it again: {retry}")


@click.command()
@name_argument
@json_option
def verify(name: str, as_json: bool) -> None:
    """Read every byte of a job's checkpoints, and exit with 70 if any is damaged."""
    from ckptorch.api import verification

    job = open_job(select_job(name))
    results = []
    for number, error in verification.verify(job):
        results.append({"number": number, "ok": error is None, "error": error})
        if not as_json:
            verdict = join(styled("damaged", "red"), f": {error}") if error else "intact"
            say(join(f"checkpoint {number}: ", verdict))
    if as_json:
        show_json(results)
    elif not results:
        note(f"{job.name} has no checkpoints.")
    if damaged := sum(not result["ok"] for result in results):
        way_out = (
            "A restore passes over those, to the newest that is intact."
            if damaged < len(results)
            else "If the job is still running, `ckptorch checkpoint` saves it afresh."
        )
        raise DamagedError(f"Damage in {damaged} of {count(len(results), 'checkpoint')}. {way_out}")


@click.command()
@name_argument
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Where to write it; - is stdout.  [default: NAME-report.html]",
)
def report(name: str, output: str | None) -> None:
    """Write one self-contained HTML page on where a job's time went, and print its path."""
    from ckptorch.report import job_report

    path = select_job(name)
    page = job_report(path).encode(errors="backslashreplace")
    if output == "-":
        click.echo(page, nl=False)
        return
    target = Path(output or f"{path.name}-report.html")
    try:
        target.write_bytes(page)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose with -o.") from error
    say(target.absolute())
