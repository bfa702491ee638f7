"""The supervisor of one member:  DIRECTORY NODE TICKET [CHECKPOINT]

Its orders come on standard input, which srun carries to other nodes at once. A signal through srun
would reach the member's own processes too, and a file may take a minute to show on NFS.
"""

import logging
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import STALE_S
from ckptorch.sdk.scheduler import Outlook, Submission
from ckptorch.supervisor.allocation import supervise
from ckptorch.supervisor.lookout import WARNING

Order = Literal["save", "stop", "cancel"]


@dataclass(frozen=True)
class _Step:
    """A share of the job's allocation. The deadline and the requeue are the job's own concern."""

    node: str
    id = ""
    task = None
    jitter_s = 0.0

    def outlook(self) -> Outlook:
        return Outlook()

    def requeue(self, submission: Submission) -> str:
        return self.id


def _obey(job: JobDirectory) -> None:
    # Not sys.stdin, whose lock this thread would hold while Python exits.
    with open(0, "rb", buffering=0, closefd=False) as orders:
        for order in orders:
            if order == b"stop\n":
                os.kill(os.getpid(), WARNING)
            else:
                job.requests.post("checkpoint" if order == b"save\n" else "cancel")
    os._exit(1)  # The job's supervisor is dead. This takes the member's processes down too.


def main() -> None:
    directory, node, ticket, *checkpoint = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(WARNING, lambda *_: None)  # An order may come just after the end.
    job = JobDirectory(Path(directory))

    def admit(journal: Journal) -> bool:
        job.requests.withdraw(*job.requests.pending())
        if journal.state.ticket != ticket:
            journal.record(e.Submitted(None, ticket))
        journal.record(e.Advanced())  # The whole job judges progress, as it knows of evictions.
        if checkpoint:
            journal.record(e.Rewound(int(checkpoint[0])))
        threading.Thread(target=_obey, args=(job,), daemon=True).start()
        return True

    supervise(job, None, _Step(node), admit, lease_wait_s=1.5 * STALE_S)
