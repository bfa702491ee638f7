import sys

import click

from ckptorch import Job
from ckptorch.cli.arguments import json_option, name_argument, select_job
from ckptorch.cli.terminal import is_terminal, say, show_json
from ckptorch.cli.waiting import save_progress


@click.command()
@name_argument
@json_option
def checkpoint(name: str, as_json: bool) -> None:
    """Save a running job now. Prints the checkpoint's number once it is durable."""
    job = Job(select_job(name))
    with save_progress(job.directory):
        number = job.checkpoint()
    if as_json:
        show_json({"number": number})
    else:
        say(f"{job.name}: saved checkpoint {number}" if is_terminal(sys.stdout) else number)
