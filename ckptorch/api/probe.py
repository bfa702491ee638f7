"""Tries the compute nodes, with real jobs that need more than one allocation."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ckptorch.api.diagnosis import Diagnosis, general_engines
from ckptorch.api.job import Job
from ckptorch.api.launch import submit_job
from ckptorch.base.paths import remove_tree
from ckptorch.control.status import Status
from ckptorch.errors import CkptorchError
from ckptorch.spec.model import JobSpec

_SHORTEST_WALLTIME_S = 60.0  # SLURM counts in minutes.
_COUNT = 'i=0; while [ $i -lt "$0" ]; do sleep 1; i=$((i + 1)); echo $i; done'


@dataclass(frozen=True)
class Probe:
    engine: str
    job: Job
    seconds: int

    def diagnosis(self, status: Status) -> Diagnosis:
        """For a job that has ended."""
        where = f"on {status.host or 'no node'} ({status.scheduler})"
        expected = "".join(f"{second + 1}\n" for second in range(self.seconds)).encode()
        if status.state != "completed":
            trouble = f"the test job is {status.state}. {status.reason}"
        elif (self.job.directory / "stdout").read_bytes() != expected:
            trouble = "the test job's output is wrong"
        elif not status.restores:
            trouble = "the test job was never restored"
        else:
            message = f"{where}, a job was saved, requeued and restored to the right output"
            return Diagnosis("node", self.engine, True, message)
        return Diagnosis("node", self.engine, False, f"{where}, {trouble}")


@contextmanager
def probes(model: JobSpec) -> Iterator[list[Probe]]:
    """One job for each engine, with the settings of `model`. Nothing is left of them afterwards."""
    walltime_s = model.walltime_s or _SHORTEST_WALLTIME_S
    seconds, token = math.ceil(walltime_s) + 1, os.urandom(3).hex()
    # Not in /tmp: the compute nodes have to see it.
    workdir = Path(model.workdir, f".ckptorch-doctor-{token}")
    with ExitStack() as cleanup:
        workdir.mkdir(mode=0o700)
        cleanup.callback(remove_tree, workdir)
        found = []
        for engine in general_engines() if model.engine == "auto" else [model.engine]:
            spec = replace(
                model,
                name=f"doctor-{engine}-{token}",
                command=("/bin/sh", "-c", _COUNT, str(seconds)),
                workdir=str(workdir),
                engine=engine,
                walltime_s=walltime_s,
                limits=replace(model.limits, retries=1),
                array=None,
            )
            job = submit_job(spec, workdir, check_engine=False)
            cleanup.callback(_discard, job)
            found.append(Probe(engine, job, seconds))
        yield found


def _discard(job: Job) -> None:
    with suppress(CkptorchError):
        job.cancel()
        job.remove()
