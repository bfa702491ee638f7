"""The program that schedulers run for each allocation: DIRECTORY SCHEDULER TICKET.

Jobs that wait in a queue name this module, so it keeps its name and arguments across releases.
"""

import logging
import sys
from pathlib import Path

from ckptorch import registry
from ckptorch.errors import EXIT_UNFINISHED, CkptorchError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal, log
from ckptorch.record.lease import STALE_S
from ckptorch.supervisor.allocation import supervise


def main() -> None:
    directory, scheduler, ticket = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    def admit(journal: Journal) -> bool:
        if journal.state.ticket != ticket:
            log.info("nothing to do: the job has ended, or was paused or submitted again")
        return journal.state.ticket == ticket

    try:
        job = JobDirectory(Path(directory))
        allocation = registry.scheduler(scheduler).enclosing_allocation(job.spec)
        # The previous allocation may still be packing up, or have died with its node.
        state = supervise(job, job.spec.walltime_s, allocation, admit, lease_wait_s=1.5 * STALE_S)
    except (CkptorchError, OSError) as error:
        log.error("%s", error)
        return
    sys.exit(EXIT_UNFINISHED if (state.phase, state.ticket) == ("queued", ticket) else 0)
