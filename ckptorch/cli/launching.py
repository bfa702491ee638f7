"""`submit`, `run` and `init`."""

import logging
import os
import shlex
import stat
import sys
from contextlib import suppress
from pathlib import Path

import click

from ckptorch.base.units import format_duration
from ckptorch.cli import views
from ckptorch.cli.echo import Echo, Narrator
from ckptorch.cli.following import show_statuses, wait_and_exit
from ckptorch.cli.options import json_option, wait_option
from ckptorch.cli.source import (
    JobCommand,
    Source,
    command_words,
    job_source,
    name_option,
    walltime_option,
)
from ckptorch.cli.terminal import count, is_terminal, note, say
from ckptorch.control.status import glance
from ckptorch.errors import InputError
from ckptorch.record import index
from ckptorch.record.index import as_argument

dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Only print what would be done; with --json, the resolved job."
)
unchecked_option = click.option(
    "--unchecked",
    is_flag=True,
    help="Do not test an engine on this host first. For login nodes unlike the compute nodes.",
)


@click.command(cls=JobCommand)
@job_source
@wait_option
@dry_run_option
@json_option
@unchecked_option
def submit(source: Source, wait: bool, dry_run: bool, as_json: bool, unchecked: bool) -> None:
    """Hand a job to its scheduler, which carries it across allocations to its end.

    A job of that name that is unfinished goes on from its last checkpoint.

    \b
      ckptorch submit job.yaml --wait
      ckptorch submit --walltime 4h -- python train.py
    """
    from ckptorch.api.arrays import submit_array
    from ckptorch.api.launch import describe_submission, submit_job

    if dry_run and as_json:
        source.show_resolved()
        return
    if dry_run:
        description = describe_submission(*source.resolve()).removesuffix("\n")
        # In a file or a pipe it is a script, and has to be exact.
        (say if is_terminal(sys.stdout) else click.echo)(description)
        return
    spec, base = source.resolve()
    if command_words():
        _warn_of_unread_input(stat.S_IFIFO, stat.S_IFREG)
    if spec.array:
        jobs = submit_array(spec, base, check_engine=not unchecked)
        note(f"Submitted {spec.name}, an array of {count(len(jobs), 'task')}.")
    else:
        jobs = [submit_job(spec, base, check_engine=not unchecked)]
        state = glance(jobs[0].directory)[1].state
        going_on = " It goes on from its last checkpoint." if state.good() else ""
        note(f"Submitted {spec.name} to {views.whereabouts(state)}.{going_on}")
    paths = [job.directory for job in jobs]
    if wait:
        wait_and_exit(paths, one=not spec.array, as_json=as_json)
    if as_json:
        show_statuses(paths, one=not spec.array)
    else:
        note(f"To follow it: ckptorch status {as_argument(index.home(base) / spec.name)} --watch")


@click.command(cls=JobCommand)
@job_source
@dry_run_option
@json_option
def run(source: Source, dry_run: bool, as_json: bool) -> None:
    """Run one allocation here, in the foreground: start the job, or go on with it.

    Ctrl-C saves the job before it exits. Inside your own batch job, this finds the deadline and
    requeues that job. Exits with the command's own status, or 75 if it is saved and unfinished.
    """
    from ckptorch.api.launch import run_job

    if as_json and not dry_run:
        raise InputError(
            "--json needs --dry-run, since `run` prints the job's own output. "
            "Afterwards, use `ckptorch status NAME --json`."
        )
    if as_json:
        source.show_resolved()
        return
    spec, base = source.resolve()
    if dry_run:
        limit = f", for up to {format_duration(spec.walltime_s)}" if spec.walltime_s else ""
        say(f"# In {spec.workdir}{limit}, as the job {index.home(base) / spec.name}:")
        say(spec.command if isinstance(spec.command, str) else shlex.join(spec.command))
        return
    _warn_of_unread_input(stat.S_IFIFO)
    logging.basicConfig(level=logging.INFO, handlers=[Narrator()])
    with Echo() as echo:
        status = run_job(spec, base, lambda job: echo.start(job.path))
        echo.start(Path(status.dir))  # A job that had ended already was never admitted.
    if status.state == "paused" and status.last_checkpoint:
        logging.info("the same command goes on from checkpoint %d", status.last_checkpoint)
    sys.exit(status.exit_status)


@click.command(cls=JobCommand)
@click.argument("file", metavar="[JOB.yaml]", default="job.yaml", type=click.Path(readable=False))
@name_option
@walltime_option
def init(file: str, name: str | None, walltime: str | None) -> None:
    """Write a short commented job file, by default job.yaml, that runs COMMAND here.

    \b
      ckptorch init -- python train.py --epochs 90
    """
    from ckptorch.jobfile.starter import starter_job_file

    if not (words := command_words()):
        raise InputError("Give the command after `--`, such as: ckptorch init -- python train.py")
    path = Path(file)
    workdir = os.path.relpath(os.getcwd(), os.path.realpath(path.parent))
    name = name or (None if path.stem in ("job", "-") else path.stem)
    text = starter_job_file(words, name=name, workdir=workdir, walltime=walltime or "1h")
    if file == "-":
        click.echo(text.encode(), nl=False)
        return
    try:
        with path.open("x", encoding="utf-8") as new:
            new.write(text)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Name another file: ckptorch init FILE -- ..."
        ) from error
    note(f"Wrote {path}. Look it over, then: ckptorch submit {shlex.quote(file)}")


def _warn_of_unread_input(*kinds: int) -> None:
    with suppress(OSError):
        if stat.S_IFMT(os.fstat(0).st_mode) in kinds:
            note(
                "ckptorch: warning: the job does not get this standard input. If it needs one, "
                "redirect a file within its command: sh -c 'COMMAND < FILE'"
            )
