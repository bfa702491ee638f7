"""The job file that `ckptorch init` writes."""

import math
from collections.abc import Sequence
from pathlib import Path

import yaml

from ckptorch.jobfile.load import job_from_command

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


def starter_job_file(
    command: Sequence[str], *, name: str | None = None, workdir: str = ".", walltime: str = "1h"
) -> str:
    """A short commented job file that runs `command` as is."""
    job = job_from_command(command, Path.cwd(), {"name": name, "walltime": walltime})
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
