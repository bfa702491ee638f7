import shlex
from pathlib import Path

import click

from ckptorch.api.submit import submit_job
from ckptorch.cli import arguments, views
from ckptorch.cli.terminal import count, note, say, show_json
from ckptorch.cli.waiting import show_statuses, wait_and_exit
from ckptorch.control.status import glance
from ckptorch.jobfile.sweep_file import load_sweep
from ckptorch.spec.model import Sweep
from ckptorch.sweep.trial_jobs import sampled_spec

_MAX_TRIALS_SHOWN = 10


@click.command()
@click.argument("file", metavar="SWEEP.yaml", type=click.Path(readable=False, path_type=Path))
@arguments.set_option
@arguments.wait_option
@arguments.dry_run_option
@arguments.json_option
@arguments.unchecked_option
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
    spec = load_sweep(file, overrides)
    assert spec.sweep
    if dry_run:
        show_json(spec.to_fields()) if as_json else _show_first_trials(spec.name, spec.sweep)
        return
    path = submit_job(spec, file.expanduser().parent, check_engine=not unchecked).directory
    where = views.scheduler_and_id(glance(path)[1].state)
    note(f"Submitted {spec.name}, a sweep of {count(spec.sweep.trials, 'trial')}, to {where}.")
    if wait:
        wait_and_exit([path], one=True, as_json=as_json)
    if as_json:
        show_statuses([path], one=True)
    else:
        note(f"To follow it: ckptorch status {shlex.quote(spec.name)} --watch")


def _show_first_trials(name: str, settings: Sweep) -> None:
    say(f"# {count(settings.trials, 'trial')}, {settings.parallel} at a time. The first:")
    for index in range(min(settings.trials, _MAX_TRIALS_SHOWN)):
        command = sampled_spec(name, settings, index).command
        say(command if isinstance(command, str) else shlex.join(command))
