"""One allocation from end to end: take the job's lease, run the loop, and requeue the job."""

import socket
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base.processes import python_command
from ckptorch.errors import CkptorchError, OwnedError, SchedulerError
from ckptorch.record import events as e
from ckptorch.record.jobdir import LOG, JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease, LeaseLostError
from ckptorch.record.state import State
from ckptorch.sdk.scheduler import Allocation, Placement, Submission
from ckptorch.spec.model import JobSpec
from ckptorch.supervisor import hooks, retry, save_timing
from ckptorch.supervisor.loop import Loop
from ckptorch.supervisor.saving import explain
from ckptorch.supervisor.single_job import SingleJob
from ckptorch.supervisor.stop_watcher import StopWatcher
from ckptorch.supervisor.workload import Context, Workload


def supervise(
    job: JobDirectory,
    walltime_s: float | None,
    allocation: Allocation | None,
    admit: Callable[[Journal], bool],
    *,
    lease_wait_s: float = 0.0,
    workload: Callable[[Context], Workload] = SingleJob,
) -> State:
    """`admit` is called once this process owns the job, and says whether it is to run."""
    watcher = StopWatcher(allocation, job.requests, walltime_s)
    with watcher.watching():
        with Lease(job.path, "allocation", lease_wait_s) as lease:
            journal = job.journal()
            if not admit(journal):
                return journal.state
            journal.reserve_room()
            ended = retry.before_allocation(journal.state, job.spec)
            if not ended:
                journal.record(e.Began(_host(allocation), allocation.id if allocation else None))
                context = Context(job, journal, lease, watcher, allocation)
                ended = _with_cause(_run_loop(workload, context), watcher)
            lease.check()
            journal.record(replace(ended, at=time.time(), used_s=time.monotonic() - watcher.began))
            if ended.phase == "queued" and allocation:
                _requeue(job, journal, allocation)
        hooks.after_allocation(job, journal.state)
    return journal.state


def _host(allocation: Allocation | None) -> str:
    node = allocation.node if isinstance(allocation, Placement) else None
    return node or socket.gethostname()


def _with_cause(ended: e.Ended, watcher: StopWatcher) -> e.Ended:
    """An eviction is not held against the job, but overrunning the time limit is."""
    if ended.phase != "queued":
        return ended
    if watcher.ending == "expired":
        return replace(ended, evicted=False, reason="It reached the time limit.")
    if watcher.given_notice and not ended.evicted:
        return replace(ended, evicted=True, reason=f"Evicted. {ended.reason or ''}".strip())
    return ended


def _run_loop(workload: Callable[[Context], Workload], context: Context) -> e.Ended:
    try:
        return Loop(workload(context)).run()
    except LeaseLostError:
        raise
    except OwnedError as error:
        return e.Ended("paused", str(error))
    except (CkptorchError, OSError) as error:
        return e.Ended("failed", explain(error))


def _requeue(job: JobDirectory, journal: Journal, allocation: Allocation) -> None:
    """The scheduler's backend sends the request: see its `Allocation.requeue`."""
    try:
        scheduler_id = allocation.requeue(submission_for(job, journal.state))
    except SchedulerError as error:
        if allocation.outlook().ending == "cancelled":
            journal.record(e.Ended("cancelled", "Cancelled by the scheduler.", keeps_ticket=True))
        else:
            reason = f"Saved, but not requeued: {error} `ckptorch resume` goes on from here."
            journal.record(e.Ended("paused", reason, keeps_ticket=True))
    else:
        if scheduler_id != journal.state.scheduler_id:
            journal.record(e.Queued(scheduler_id))


def submission(spec: JobSpec, directory: Path, scheduler: str, state: State) -> Submission:
    """What a scheduler is asked to run for a job."""
    ticket = state.ticket or ""
    return Submission(
        spec=spec,
        directory=directory,
        ticket=ticket,
        command=python_command("ckptorch.allocate", directory, scheduler, ticket),
        log=directory / LOG,
        avoid_hosts=tuple(state.unfit_hosts),
        shortest_useful_s=save_timing.shortest_useful_allocation_s(state),
    )


def submission_for(job: JobDirectory, state: State) -> Submission:
    return submission(job.spec, job.path, state.scheduler or "", state)
