import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import click
import yaml

from ckptorch.cli.arguments import JobCommand, command_words, name_option, walltime_option
from ckptorch.cli.terminal import note
from ckptorch.errors import InputError
from ckptorch.jobfile.load import job_from_mapping

_STARTER = """\
# Submit this with `ckptorch submit FILE`. Only `command` is required.
{job}

# The length of one allocation. The job is saved before it ends, and goes on in the next.
walltime: {walltime}

# resources: {{cpus: 4, memory: 8G}}
# env: {{OMP_NUM_THREADS: 4}}
# setup: module load gcc        # shell lines, run at the start of every allocation
# checkpoint: {{every: 30m}}      # default: chosen from what a checkpoint costs
# slurm: {{partition: NAME, account: NAME}}
# profile: backfill             # start in any gap of the queue
"""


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


def starter_job_file(
    command: Sequence[str], *, name: str | None = None, workdir: str = ".", walltime: str = "1h"
) -> str:
    """A short commented job file that runs `command` as is."""
    job = job_from_mapping({"command": command}, Path.cwd(), {"name": name, "walltime": walltime})
    lines = [f"name: {_scalar(job.name)}", f"command: {_list(job.command)}"]
    if workdir != ".":
        lines.append(f"workdir: {_scalar(workdir.replace('$', '$$'))}")
    return _STARTER.format(job="\n".join(lines), walltime=_scalar(walltime))


def _scalar(text: str) -> str:
    return _list([text])[1:-1]


def _list(words: Sequence[str]) -> str:
    # PyYAML quotes whatever any reader could take for something else; escapes keep it on one line.
    escape = not all(
        word.isprintable() and "\N{REPLACEMENT CHARACTER}" not in word for word in words
    )
    listed = yaml.safe_dump(
        list(words),
        default_flow_style=True,
        default_style='"' if escape else None,
        allow_unicode=not escape,
        width=math.inf,
    )
    return listed.strip()
