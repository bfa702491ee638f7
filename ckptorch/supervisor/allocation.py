"""One allocation from end to end: take the job's lease, run the loop, and requeue the job."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base.processes import python_command
from ckptorch.errors import CkptorchError, ConflictError, OwnedError, SchedulerError
from ckptorch.record import events as e
from ckptorch.record.jobdir import LOG, JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease, LeaseLostError
from ckptorch.record.state import State
from ckptorch.record.worker_layout import has_parts
from ckptorch.sdk.scheduler import Allocation, Placement, Submission
from ckptorch.spec.model import JobSpec
from ckptorch.supervisor import completion, hooks, retry, save_timing
from ckptorch.supervisor.loop import Loop
from ckptorch.supervisor.outage import LONGEST_IDLE_S, Outage, explain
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
    lease: Lease | None = None,
    workload: Callable[[Context], Workload] = SingleJob,
) -> State:
    """`admit` is called once this process owns the job, and says whether it is to run."""
    watcher = StopWatcher(allocation, job.requests, walltime_s)
    lease = lease or Lease(job.path, "allocation", lease_wait_s)
    with watcher.watching():
        with ExitStack() as held:
            early = Outage(watcher.must_stop)
            early.wait_out(lambda: held.enter_context(lease), LONGEST_IDLE_S)
            journal = early.wait_out(job.journal, LONGEST_IDLE_S)
            if not admit(journal):
                return journal.state
            outage = Outage(partial(_must_end, lease, watcher, journal.state))
            journal.wait_out = outage.wait_out
            _carry(workload, Context(job, journal, lease, watcher, allocation, outage))
        hooks.after_allocation(job, journal.state)
    return journal.state


def _carry(workload: Callable[[Context], Workload], context: Context) -> None:
    job, journal, watcher = context.job, context.journal, context.watcher
    journal.reserve_room()
    ended = retry.before_allocation(journal.state, job.spec)
    ended = ended or _with_cause(_run_loop(workload, context), watcher)
    ended = replace(ended, at=time.time(), used_s=time.monotonic() - watcher.began)
    try:
        context.outage.wait_out(context.lease.check)
        journal.record(ended)
        if completion.is_to_delete(job.spec, journal.state):
            completion.delete_checkpoints(job, journal)
    except OSError as error:
        # To the next allocation, this one then looks like a lost node.
        ended = e.Ended("queued", explain(error)) if ended.exit_code is not None else ended
        journal.state.apply(ended)
    if ended.phase == "queued" and context.allocation:
        requeue(job, journal, context.allocation, context.outage)


def _must_end(lease: Lease, watcher: StopWatcher, state: State) -> bool:
    """Whether to stop waiting for storage. It raises if another owner has taken over meanwhile."""
    with suppress(OSError):
        lease.check()
    margin_s = (state.plan and state.plan.margin_s) or 0.0
    return watcher.must_stop() or watcher.is_past_deadline(margin_s)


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
    journal, allocation = context.journal, context.allocation
    try:
        granted = getattr(allocation, "memory_bytes", None)
        journal.record(e.Began(_host(allocation), allocation.id if allocation else None, granted))
        return Loop(context.outage.wait_out(lambda: workload(context), LONGEST_IDLE_S)).run()
    except LeaseLostError:
        raise
    except ConflictError as error:
        return e.Ended("paused", str(error), conflicts=error.paths)
    except OwnedError as error:
        return e.Ended("paused", str(error))
    except OSError as error:
        stop, spec = context.watcher.stop(), context.job.spec
        requeues = allocation is not None
        if stop in (None, "deadline", "evicted"):
            return retry.after_outage(journal.state, spec, explain(error), can_requeue=requeues)
        return retry.on_request(stop)
    except CkptorchError as error:
        return e.Ended("failed", str(error))


def requeue(job: JobDirectory, journal: Journal, allocation: Allocation, outage: Outage) -> None:
    """The scheduler's backend sends the request: see its `Allocation.requeue`."""
    request = submission_for(job, journal.state)
    try:
        scheduler_id = outage.wait_out(lambda: allocation.requeue(request))
    except (SchedulerError, OSError) as error:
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
    savers = {kept.host for kept in state.checkpoints.values() if kept.host}
    return Submission(
        spec=spec,
        directory=directory,
        ticket=ticket,
        command=python_command("ckptorch.allocate", directory, scheduler, ticket),
        log=directory / LOG,
        avoid_hosts=tuple(state.unfit_hosts),
        fit_hosts=tuple(sorted(savers.difference(state.unfit_hosts))),
        shortest_useful_s=save_timing.shortest_useful_allocation_s(state),
        outlasts_nodes=has_parts(spec),
    )


def submission_for(job: JobDirectory, state: State) -> Submission:
    return submission(job.spec, job.path, state.scheduler or "", state)
