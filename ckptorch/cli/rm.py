from pathlib import Path

import click

from ckptorch import Job
from ckptorch.cli.arguments import for_each, names_argument, select_jobs
from ckptorch.cli.terminal import note


@click.command()
@names_argument
def rm(names: tuple[str, ...]) -> None:
    """Delete jobs' records, logs and checkpoints. The files that they wrote stay."""

    def remove(path: Path) -> None:
        kept = Job(path).remove()
        note(f"Removed {path.name}.")
        for folder in kept:
            note(
                f"Kept {folder}. Rollbacks set its files aside, and they may hold the only copy of "
                "what somebody else wrote. Delete it once you have looked."
            )

    for_each(select_jobs(names), remove)
