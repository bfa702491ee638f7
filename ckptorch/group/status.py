"""How each worker of a job stands."""

from msgspec import Struct

from ckptorch.group import layout
from ckptorch.record.events import Phase
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.state import State
from ckptorch.spec.model import Workers


class WorkerStatus(Struct, frozen=True, kw_only=True):
    rank: int
    state: Phase
    restores: int
    deaths: int
    host: str | None


def worker_statuses(
    job: JobDirectory, workers: Workers, whole: State, phase: Phase
) -> tuple[WorkerStatus, ...]:
    found = []
    for rank in layout.ranks(workers):
        path = layout.member_directory(job.path, rank)
        own = Journal.at_a_glance(path).state if JobDirectory.exists_at(path) else whole
        # A worker that was stopped for the sake of another has not failed itself.
        state: Phase = "paused" if phase == "failed" and own is not whole else phase
        if own.exit_code == 0 or (own.phase, phase) == ("failed", "failed"):
            state = own.phase
        found.append(
            WorkerStatus(
                rank=int(rank),
                state=state,
                restores=own.restores,
                deaths=whole.deaths.get(rank, 0),
                host=own.host,
            )
        )
    return tuple(found)
