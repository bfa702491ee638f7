import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import click

from ckptorch.api.status import follow
from ckptorch.cli.arguments import name_argument, select_job
from ckptorch.control.status import open_job
from ckptorch.errors import InputError
from ckptorch.record import worker_layout


@click.command()
@name_argument
@click.option("--stderr", is_flag=True, help="Print its stderr instead of its stdout.")
@click.option("-f", "--follow", "keep_on", is_flag=True, help="Go on until the job ends or stops.")
@click.option("--rank", metavar="N", help="Of this worker, or of `leader`.  [default: 0]")
def logs(name: str, stderr: bool, keep_on: bool, rank: str | None) -> None:
    """Print the job's own output, byte for byte, and nothing else."""
    job = open_job(select_job(name))
    path = job.stderr if stderr else job.stdout
    if rank is not None:
        if rank not in (worker_layout.members(job.spec.workers) if job.spec.workers else ()):
            raise InputError(f"{job.name!r} has no worker {rank}. `ckptorch status` lists them.")
        path = worker_layout.member_directory(job.path, rank) / path.name
    follower = Follower(path, sys.stdout.buffer)
    follower.copy_new()
    if keep_on:
        for _ in follow([job.path]):
            follower.copy_new()


class Follower:
    """Copies a growing file. Output that is rolled back and written again is not shown twice."""

    def __init__(self, path: Path, sink: BinaryIO, *, from_end: bool = False) -> None:
        self._path = path
        self._sink = sink
        self._offset = path.stat().st_size if from_end and path.exists() else 0

    def copy_new(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while block := file.read(1 << 20):
                self._sink.write(block)
                self._offset += len(block)
            self._sink.flush()
