from pathlib import Path

import click

from ckptorch.cli.arguments import name_argument, select_job
from ckptorch.cli.terminal import say
from ckptorch.errors import InputError
from ckptorch.report import job_report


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
