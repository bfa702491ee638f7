import os
import shlex
from pathlib import Path

import click

from ckptorch.cli.arguments import JobCommand, command_words, name_option, walltime_option
from ckptorch.cli.terminal import note
from ckptorch.errors import InputError
from ckptorch.jobfile.starter import starter_job_file


@click.command(cls=JobCommand)
@click.argument("file", metavar="[JOB.yaml]", default="job.yaml", type=click.Path(readable=False))
@name_option
@walltime_option
def init(file: str, name: str | None, walltime: str | None) -> None:
    """Write a short commented job file, by default job.yaml, that runs COMMAND here.

    \b
      ckptorch init -- python train.py --epochs 90
    """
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
