"""The truth about jobs: their journals, checked against their owners and their schedulers."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptorch import registry
from ckptorch.errors import EXIT_FAILURE, EXIT_UNFINISHED, CkptorchError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import current_owner
from ckptorch.record.state import State
from ckptorch.supervisor.lifecycle import fallback_point

ACTIVE = ("queued", "running")


class Status(Struct, frozen=True, kw_only=True):
    name: str
    state: e.Phase
    exit_code: int | None
    """The command's own, and so None unless the command has ended."""
    reason: str | None
    engine: str | None
    engine_reason: str | None
    scheduler: str | None
    scheduler_id: str | None
    host: str | None
    allocations: int
    restores: int
    checkpoints: int
    """How many were made, not how many are kept."""
    last_checkpoint: int | None
    last_checkpoint_age_s: float | None
    proven: bool
    """Whether any good checkpoint is."""
    time_left_s: float | None
    margin_s: float | None
    margin_reason: str | None
    every_s: float | None
    every_reason: str | None
    warnings: tuple[str, ...]
    dir: str

    @property
    def exit_status(self) -> int:
        """What `ckptorch run` and `--wait` exit with."""
        if self.exit_code is not None:
            return self.exit_code
        return EXIT_FAILURE if self.state == "failed" else EXIT_UNFINISHED


class CheckpointInfo(Struct, frozen=True, kw_only=True):
    number: int
    state: str
    """`good` or `bad`."""
    reason: str | None
    proven: bool
    created: float
    logical_bytes: int
    new_bytes: int
    pause_s: float
    durable_s: float
    new_files: tuple[str, ...]


def statuses(jobs: Sequence[tuple[JobDirectory, Journal]]) -> list[Status]:
    """With at most one query to each scheduler, about those jobs that should be in its queue."""
    unowned: dict[str | None, list[tuple[JobDirectory, Journal]]] = defaultdict(list)
    for job, journal in jobs:
        journal.catch_up()
        if journal.state.phase in ACTIVE and not current_owner(job.path):
            unowned[journal.state.scheduler].append((job, journal))
    corrections: dict[Path, tuple[e.Phase, str | None]] = {}
    for scheduler, group in unowned.items():
        ids = [journal.state.scheduler_id for _, journal in group if journal.state.scheduler_id]
        queue = None
        with suppress(CkptorchError):
            queue = registry.scheduler(scheduler).query(ids) if scheduler and ids else {}
        for job, journal in group:
            # Whatever moved meanwhile explains the scheduler's answer better than a loss would.
            if not current_owner(job.path) and not journal.catch_up():
                found = "queued" if queue is None else queue.get(journal.state.scheduler_id or "")
                corrections[job.path] = _without_owner(journal.state, found)
    return [_status(job, journal.state, corrections.get(job.path)) for job, journal in jobs]


def checkpoints_of(job: JobDirectory, state: State) -> list[CheckpointInfo]:
    return [
        CheckpointInfo(
            number=number,
            state="bad" if kept.bad else "good",
            reason=kept.bad,
            proven=kept.proven,
            created=kept.saved.at,
            logical_bytes=kept.saved.logical_bytes,
            new_bytes=kept.saved.new_bytes,
            pause_s=kept.saved.pause_s,
            durable_s=kept.saved.durable_s,
            # Chunks that newer checkpoints share move out of a pack when it is compacted.
            new_files=tuple(
                str(path)
                for name in kept.saved.new_files
                if (path := job.checkpoints / name).exists()
            ),
        )
        for number, kept in sorted(state.checkpoints.items())
    ]


def _without_owner(state: State, in_queue: str | None) -> tuple[e.Phase, str | None]:
    if in_queue == "cancelled":
        return "cancelled", "Cancelled by the scheduler."
    if in_queue:
        return "queued", state.reason if state.phase == "queued" else "Its allocation was lost."
    if state.phase == "running":
        return "paused", "It was killed, or lost with its node."
    return "paused", "It left the queue without running."


def _status(
    job: JobDirectory, state: State, correction: tuple[e.Phase, str | None] | None
) -> Status:
    phase, reason = correction or (state.phase, state.reason)
    now, plan, last = time.time(), state.plan, fallback_point(state)
    time_left_s = None
    if phase == "running" and plan and plan.remaining_s is not None:
        time_left_s = max(plan.at + plan.remaining_s - now, 0)
    return Status(
        name=job.name,
        state=phase,
        exit_code=state.exit_code,
        reason=reason,
        engine=state.engine,
        engine_reason=state.engine_why,
        scheduler=state.scheduler,
        scheduler_id=state.scheduler_id,
        host=state.host,
        allocations=state.allocations,
        restores=state.restores,
        checkpoints=state.saves,
        last_checkpoint=last,
        last_checkpoint_age_s=max(now - state.checkpoints[last].saved.at, 0) if last else None,
        proven=any(state.checkpoints[number].proven for number in state.good()),
        time_left_s=time_left_s,
        margin_s=plan.margin_s if plan else None,
        margin_reason=plan.margin_why if plan else None,
        every_s=plan.every_s if plan else None,
        every_reason=plan.every_why if plan else None,
        warnings=tuple(state.warnings),
        dir=str(job.path),
    )
