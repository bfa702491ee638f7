"""What a scheduler is asked to run for a job."""

from pathlib import Path

from msgspec.structs import replace

from ckptorch import registry
from ckptorch.errors import InputError
from ckptorch.processes import python_command
from ckptorch.record.jobdir import LOG, JobDirectory
from ckptorch.record.state import State
from ckptorch.scheduler import Submission
from ckptorch.spec.model import Array, JobSpec
from ckptorch.supervisor import timing

TASK_VARIABLE = "CKPTORCH_TASK"


def choose_scheduler(spec: JobSpec) -> str:
    name = spec.scheduler
    if name == "auto":
        name = next(name for name, each in registry.schedulers().items() if not each.unavailable())
    elif reason := registry.scheduler(name).unavailable():
        raise InputError(f"Scheduler {name} cannot be used here: {reason}")
    spans_nodes = getattr(registry.scheduler(name), "spans_nodes", False)
    if spec.workers and spec.workers.nodes > 1 and not spans_nodes:
        raise InputError(f"Scheduler {name} grants one node at a time. Remove workers.nodes.")
    return name


def task_spec(spec: JobSpec, task: int) -> JobSpec:
    """A task is an ordinary job. Its `array` holds only itself, and how many may run beside it."""
    return replace(
        spec,
        name=f"{spec.name}.{task}",
        env={**spec.env, TASK_VARIABLE: str(task)},
        array=Array((task,), spec.array.parallel if spec.array else None),
    )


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
