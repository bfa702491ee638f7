"""What a scheduler is asked to run for a job."""

from pathlib import Path

from ckptorch.base.processes import python_command
from ckptorch.record.jobdir import LOG, JobDirectory
from ckptorch.record.state import State
from ckptorch.sdk.scheduler import Submission
from ckptorch.spec.model import JobSpec
from ckptorch.supervisor import timing


def submission(spec: JobSpec, directory: Path, scheduler: str, state: State) -> Submission:
    ticket = state.ticket or ""
    return Submission(
        spec=spec,
        directory=directory,
        ticket=ticket,
        command=python_command("ckptorch.allocate", directory, scheduler, ticket),
        log=directory / LOG,
        avoid_hosts=tuple(state.unfit_hosts),
        shortest_useful_s=timing.shortest_useful_allocation_s(state),
    )


def submission_for(job: JobDirectory, state: State) -> Submission:
    return submission(job.spec, job.path, state.scheduler or "", state)
