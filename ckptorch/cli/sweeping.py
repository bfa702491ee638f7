"""`sweep` and `export`."""

import shlex
from pathlib import Path

import click

from ckptorch.cli import views
from ckptorch.cli.following import show_statuses, wait_and_exit
from ckptorch.cli.launching import dry_run_option, unchecked_option
from ckptorch.cli.options import json_option, name_argument, select_job, set_option, wait_option
from ckptorch.cli.terminal import count, note, say, show_json
from ckptorch.control.status import glance, open_job
from ckptorch.errors import InputError
from ckptorch.spec.model import Sweep

_MOST_SHOWN = 10


@click.command()
@click.argument("file", metavar="SWEEP.yaml", type=click.Path(readable=False, path_type=Path))
@set_option
@wait_option
@dry_run_option
@json_option
@unchecked_option
def sweep(
    file: Path,
    overrides: tuple[str, ...],
    wait: bool,
    dry_run: bool,
    as_json: bool,
    unchecked: bool,
) -> None:
    """Run many trials of a command under a policy. Each trial is an ordinary job.

    The sweep goes on in the background. `status`, `pause`, `resume`, `cancel`, `report` and `rm`
    take its name, and one that is unfinished goes on from its journal.
    """
    from ckptorch.api.launch import submit_job
    from ckptorch.jobfile.sweep_file import load_sweep

    spec = load_sweep(file, overrides)
    assert spec.sweep
    if dry_run:
        show_json(spec.to_fields()) if as_json else _show_first_trials(spec.name, spec.sweep)
        return
    path = submit_job(spec, file.expanduser().parent, check_engine=not unchecked).directory
    where = views.whereabouts(glance(path)[1].state)
    note(f"Submitted {spec.name}, a sweep of {count(spec.sweep.trials, 'trial')}, to {where}.")
    if wait:
        wait_and_exit([path], one=True, as_json=as_json)
    if as_json:
        show_statuses([path], one=True)
    else:
        note(f"To follow it: ckptorch status {shlex.quote(spec.name)} --watch")


@click.command()
@name_argument
@json_option
def export(name: str, as_json: bool) -> None:
    """Print a sweep's trials as CSV. With --json, also their curves and the best one's schedule."""
    from ckptorch.sweep.results import Results

    job = open_job(select_job(name))
    if not job.spec.sweep:
        raise InputError(f"{job.name!r} is not a sweep. `ckptorch logs` prints a job's output.")
    results = Results(job)
    show_json(results.as_json()) if as_json else click.echo(results.as_csv(), nl=False)


def _show_first_trials(name: str, settings: Sweep) -> None:
    from ckptorch.sweep.trial_jobs import sampled_spec

    say(f"# {count(settings.trials, 'trial')}, {settings.parallel} at a time. The first:")
    for index in range(min(settings.trials, _MOST_SHOWN)):
        command = sampled_spec(name, settings, index).command
        say(command if isinstance(command, str) else shlex.join(command))
