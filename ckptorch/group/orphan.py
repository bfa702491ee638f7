"""What a part's supervisor becomes when it no longer hears from the whole job's.

The scheduler has been told to keep the allocation when a node is lost. If that node was the first,
the allocation would sit idle until its time limit, so a surviving node has to requeue the job.
"""

import logging
import sys
from pathlib import Path

from ckptorch.errors import CkptorchError, OwnedError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import log
from ckptorch.record.lease import STALE_S, Lease
from ckptorch.sdk import registry
from ckptorch.supervisor.allocation import requeue
from ckptorch.supervisor.outage import Outage


def _requeue_if_unsupervised(job: JobDirectory, node: str) -> None:
    journal = job.journal()
    state, granted = journal.state, (journal.state.allocations, journal.state.scheduler_id)
    if node == state.host or not state.scheduler:  # Its end on a live node ends the allocation.
        return
    # A supervisor that lives goes on renewing the lease. Then it is this node that is cut off.
    with Lease(job.path, "control", wait_s=1.5 * STALE_S):
        journal.catch_up()
        is_left = state.phase == "running" and (state.allocations, state.scheduler_id) == granted
        allocation = registry.scheduler(state.scheduler).enclosing_allocation(job.spec)
        if allocation and is_left:
            if state.host not in state.lost_hosts:  # Another survivor may have been quicker.
                journal.record(e.Setback("lost", "it ran the job's supervisor", host=state.host))
            requeue(job, journal, allocation, Outage())


def main() -> None:
    """Its arguments are the whole job's directory, and this node."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        _requeue_if_unsupervised(JobDirectory(Path(sys.argv[1])), sys.argv[2])
    except OwnedError:
        pass
    except (CkptorchError, OSError) as error:
        log.error("%s", error)
