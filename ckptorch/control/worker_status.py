"""The part of a job's status that is about its workers and their nodes."""

from typing import Literal

from msgspec import Struct

from ckptorch.record import worker_layout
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


class NodeStatus(Struct, frozen=True, kw_only=True):
    """A node of the last allocation."""

    host: str
    role: Literal["working", "spare", "lost"]
    ranks: tuple[int, ...]


class CutStatus(Struct, frozen=True, kw_only=True):
    """A kept checkpoint of a group on several nodes."""

    number: int
    hosts: tuple[str, ...]
    logical_bytes: int
    pause_s: float


class RecoveryStatus(Struct, frozen=True, kw_only=True):
    at: float
    cause: str
    cut: int | None
    """To which the group went back. None is for its beginning."""
    seconds: float
    read_store: tuple[str, ...]
    """The nodes that had no copy of the cut."""


def worker_statuses(
    job: JobDirectory, workers: Workers, whole: State, phase: Phase
) -> tuple[WorkerStatus, ...]:
    found = []
    for rank in worker_layout.ranks(workers):
        path = worker_layout.member_directory(job.path, rank)
        own = Journal.at_a_glance(path).state if JobDirectory.exists_at(path) else whole
        # A worker that was stopped for the sake of another has not failed itself.
        state: Phase = "paused" if phase == "failed" and own is not whole else phase
        if own.exit_code == 0 or (own.phase, phase) == ("failed", "failed"):
            state = own.phase
        placed = whole.placed and whole.placed.hosts[worker_layout.part_of(workers, rank)]
        found.append(
            WorkerStatus(
                rank=int(rank),
                state=state,
                restores=own.restores,
                deaths=whole.deaths.get(rank, 0),
                host=placed or own.host,
            )
        )
    return tuple(found)


def node_statuses(workers: Workers, state: State) -> tuple[NodeStatus, ...]:
    if not (placed := state.placed):
        return ()
    ranks: dict[str, list[int]] = {host: [] for host in placed.hosts.values()}
    for rank in worker_layout.ranks(workers):
        ranks[placed.hosts[worker_layout.part_of(workers, rank)]].append(int(rank))
    working = (host for host in ranks if host not in state.lost_hosts)
    return (
        *(NodeStatus(host=host, role="working", ranks=tuple(ranks[host])) for host in working),
        *(NodeStatus(host=host, role="spare", ranks=()) for host in placed.spare),
        *(NodeStatus(host=host, role="lost", ranks=()) for host in state.lost_hosts),
    )


def cut_statuses(state: State) -> tuple[CutStatus, ...]:
    return tuple(
        CutStatus(
            number=number,
            hosts=tuple(dict.fromkeys(kept.hosts.values())),
            logical_bytes=kept.saved.logical_bytes,
            pause_s=kept.saved.pause_s,
        )
        for number, kept in sorted(state.checkpoints.items())
        if not kept.bad
    )


def recovery_statuses(state: State) -> tuple[RecoveryStatus, ...]:
    return tuple(
        RecoveryStatus(
            at=each.at,
            cause=each.cause,
            cut=each.number,
            seconds=each.seconds,
            read_store=each.read_store,
        )
        for each in state.recoveries
    )
