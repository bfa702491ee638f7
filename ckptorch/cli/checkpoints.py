import time

import click

from ckptorch import Job
from ckptorch.base.units import format_duration, format_size
from ckptorch.cli.arguments import json_option, name_argument, select_job
from ckptorch.cli.terminal import columns, note, say, show_json, styled
from ckptorch.record.index import as_argument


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
