"""Handing a job to a scheduler and taking it back. The caller holds the job's lease."""

import os
from contextlib import suppress

from msgspec.structs import replace

from ckptorch.errors import InputError, SchedulerError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.record.state import State
from ckptorch.sdk import registry
from ckptorch.sdk.scheduler import ALIVE, Held, shown_id
from ckptorch.spec.model import Array, JobSpec
from ckptorch.supervisor.allocation import submission_for
from ckptorch.transfer.packing import pack

_LETTING_GO_S = 5.0


def control(job: JobDirectory) -> Lease:
    """The lease. A supervisor holds it for a moment after `wait` has seen the job's end."""
    has_ended = Journal.at_a_glance(job.path).state.phase not in ("queued", "running")
    return Lease(job.path, "control", _LETTING_GO_S if has_ended else 0)


def new_ticket() -> str:
    return os.urandom(6).hex()


def issue_ticket(
    job: JobDirectory, journal: Journal, scheduler: str | None, ticket: str | None = None
) -> None:
    """From now on, allocations that were asked for earlier run nothing."""
    job.requests.withdraw(*job.requests.pending())
    journal.record(e.Submitted(scheduler, ticket or new_ticket()))


def enqueue(job: JobDirectory, journal: Journal, scheduler: str) -> None:
    issue_ticket(job, journal, scheduler)
    try:
        request = pack(submission_for(job, journal.state), scheduler)
        scheduler_id = registry.scheduler(scheduler).submit(request)
    except BaseException as error:
        void_ticket(journal, error)
        raise
    journal.record(e.Queued(scheduler_id))


def void_ticket(journal: Journal, error: BaseException) -> None:
    """Should the scheduler have taken the job after all, its allocation runs nothing."""
    journal.record(e.Ended("paused", f"It was not submitted. {error}".strip()))


def dequeue(state: State) -> None:
    # If the scheduler cannot be reached, the allocation will find its ticket void.
    with suppress(SchedulerError):
        if state.ticket and state.scheduler and state.scheduler_id:
            registry.scheduler(state.scheduler).cancel(state.scheduler_id)


def refuse_if_queued(job: JobDirectory, state: State) -> None:
    """A job that its scheduler holds is taken out of the queue instead."""
    if state.phase in ("queued", "running") and state.scheduler and state.scheduler_id:
        found = registry.scheduler(state.scheduler).query([state.scheduler_id])
        if isinstance(found.get(state.scheduler_id), Held):
            dequeue(state)
        elif found.get(state.scheduler_id) in ALIVE:
            raise InputError(
                f"Job {job.name!r} is already in the queue of {state.scheduler}, as "
                f"{shown_id(state.scheduler_id)}. Pause or cancel it first."
            )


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
