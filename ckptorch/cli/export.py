import click

from ckptorch.cli.arguments import json_option, name_argument, select_job
from ckptorch.cli.terminal import show_json
from ckptorch.control.status import open_job
from ckptorch.errors import InputError
from ckptorch.sweep.results import Results


@click.command()
@name_argument
@json_option
def export(name: str, as_json: bool) -> None:
    """Print a sweep's trials as CSV. With --json, also their curves and the best one's schedule."""
    job = open_job(select_job(name))
    if not job.spec.sweep:
        raise InputError(f"{job.name!r} is not a sweep. `ckptorch logs` prints a job's output.")
    results = Results(job)
    show_json(results.as_json()) if as_json else click.echo(results.as_csv(), nl=False)
