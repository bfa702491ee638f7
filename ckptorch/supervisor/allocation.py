"""One allocation from end to end: take the job, carry it, record the outcome, ask for more."""

import socket
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from ckptorch.errors import CkptorchError, OwnedError, SchedulerError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease, LeaseLostError
from ckptorch.record.state import State
from ckptorch.sdk.scheduler import Allocation, Placement
from ckptorch.supervisor import hooks, lifecycle
from ckptorch.supervisor.attempts import Attempts
from ckptorch.supervisor.lookout import Lookout
from ckptorch.supervisor.saving import explain
from ckptorch.supervisor.submission import submission_for


class Carrier(Protocol):
    def run(self) -> e.Ended: ...


def supervise(
    job: JobDirectory,
    walltime_s: float | None,
    allocation: Allocation | None,
    admit: Callable[[Journal], bool],
    *,
    lease_wait_s: float = 0.0,
    carrier: Callable[..., Carrier] = Attempts,
) -> State:
    """`admit` is called once this process owns the job, and says whether it is to run."""
    lookout = Lookout(allocation, job.requests, walltime_s)
    with lookout.watching():
        with Lease(job.path, "allocation", lease_wait_s) as lease:
            journal = job.journal()
            if not admit(journal):
                return journal.state
            journal.reserve_room()
            ended = lifecycle.before_allocation(journal.state, job.spec)
            if not ended:
                journal.record(e.Began(_host(allocation), allocation.id if allocation else None))
                ended = _with_cause(
                    _carry(carrier, job, journal, lease, lookout, allocation), lookout
                )
            lease.check()
            journal.record(replace(ended, at=time.time(), used_s=time.monotonic() - lookout.began))
            if ended.phase == "queued" and allocation:
                _requeue(job, journal, allocation)
        hooks.after_allocation(job, journal.state)
    return journal.state


def _host(allocation: Allocation | None) -> str:
    node = allocation.node if isinstance(allocation, Placement) else None
    return node or socket.gethostname()


def _with_cause(ended: e.Ended, lookout: Lookout) -> e.Ended:
    """An eviction is not held against the job, but overrunning the time limit is."""
    if ended.phase != "queued":
        return ended
    if lookout.ending == "expired":
        return replace(ended, evicted=False, reason="It reached the time limit.")
    if lookout.given_notice and not ended.evicted:
        return replace(ended, evicted=True, reason=f"Evicted. {ended.reason or ''}".strip())
    return ended


def _carry(
    carrier: Callable[..., Carrier],
    job: JobDirectory,
    journal: Journal,
    lease: Lease,
    lookout: Lookout,
    allocation: Allocation | None,
) -> e.Ended:
    try:
        return carrier(job, journal, lease, lookout, allocation).run()
    except LeaseLostError:
        raise
    except OwnedError as error:
        return e.Ended("paused", str(error))
    except (CkptorchError, OSError) as error:
        return e.Ended("failed", explain(error))


def _requeue(job: JobDirectory, journal: Journal, allocation: Allocation) -> None:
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
