"""The program that schedulers run for each allocation: DIRECTORY SCHEDULER TICKET.

Jobs that wait in a queue name this module, so it keeps its name and arguments across releases.
"""

import logging
import sys
from contextlib import suppress
from pathlib import Path

from ckptorch.api.run import workload_for
from ckptorch.errors import EXIT_UNFINISHED, CkptorchError, SchedulerError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal, log
from ckptorch.record.lease import STALE_S
from ckptorch.record.state import State
from ckptorch.sdk import registry
from ckptorch.sdk.scheduler import ALIVE, Allocation, shown_id
from ckptorch.supervisor.allocation import supervise
from ckptorch.supervisor.outage import LONGEST_IDLE_S, Outage


def _twin(state: State, allocation: Allocation | None) -> str | None:
    """A request whose reply was lost, and that was sent again, may have been granted twice."""
    known = state.scheduler_id
    if allocation and known and state.scheduler and shown_id(known) != shown_id(allocation.id):
        with suppress(SchedulerError):
            if registry.scheduler(state.scheduler).query([known]).get(known) in ALIVE:
                return shown_id(known)
    return None


def _open(directory: Path) -> tuple[JobDirectory, Journal] | None:
    try:
        job = JobDirectory(directory)
    except FileNotFoundError:
        log.info("nothing to do: %s has been moved or removed", directory)
        return None
    return job, job.journal()


def main() -> None:
    directory, scheduler, ticket = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    def admit(journal: Journal) -> bool:
        if journal.state.ticket != ticket:
            log.info("nothing to do: the job has ended, or was paused or submitted again")
            return False
        if twin := _twin(journal.state, allocation):
            log.info("nothing to do: the job is also in the queue as %s", twin)
        return not twin

    try:
        if not (opened := Outage().wait_out(lambda: _open(Path(directory)), LONGEST_IDLE_S)):
            return
        job, journal = opened
        allocation = registry.scheduler(scheduler).enclosing_allocation(job.spec)
        if not admit(journal):  # Without waiting for the lease, or taking it from a silent twin.
            return
        # The previous allocation may still be packing up, or have died with its node.
        state = supervise(
            job,
            job.spec.walltime_s,
            allocation,
            admit,
            lease_wait_s=1.5 * STALE_S,
            workload=workload_for(job.spec),
        )
    except (CkptorchError, OSError) as error:
        log.error("%s", error)
        return
    sys.exit(EXIT_UNFINISHED if (state.phase, state.ticket) == ("queued", ticket) else 0)


if __name__ == "__main__":
    main()
