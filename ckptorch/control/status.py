"""The truth about jobs: their journals, checked against their owners and their schedulers."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptorch.base.processes import last_lines
from ckptorch.base.units import MIB
from ckptorch.control.worker_status import (
    CutStatus,
    NodeStatus,
    RecoveryStatus,
    WorkerStatus,
    cut_statuses,
    node_statuses,
    recovery_statuses,
    worker_statuses,
)
from ckptorch.errors import EXIT_FAILURE, EXIT_UNFINISHED, CkptorchError, DamagedError, InputError
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.events import Phase
from ckptorch.record.index import as_argument
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import current_owner
from ckptorch.record.messages import Activity, read_pulse
from ckptorch.record.state import State
from ckptorch.sdk import registry
from ckptorch.sdk.batch import Queues, Reply
from ckptorch.sdk.scheduler import Held, MemoryReporter, shown_id
from ckptorch.supervisor.completion import is_to_delete
from ckptorch.supervisor.retry import fallback_point

ACTIVE = ("queued", "running")
_KILLED_FOR_MEMORY = "It ran out of memory, and the scheduler killed it."
_USUAL_MEMORY_BYTES = 2 << 30


class TrialStatus(Struct, frozen=True, kw_only=True):
    id: str
    params: dict[str, str | int | float | bool]
    state: Phase
    reason: str | None
    exit_code: int | None
    step: float | None
    value: float | None
    """At that step. None if there is none yet, or it is not a number."""
    restores: int
    parent: str | None
    cloned_at: float | None
    """The last step that it has from its parent."""


class Status(Struct, frozen=True, kw_only=True):
    """A job at one moment. `ckptorch status --json` has the same fields."""

    name: str
    state: e.Phase
    exit_code: int | None
    """The command's own, and so None unless the command has ended."""
    reason: str | None
    next_command: str | None
    """What to type for a job that has failed or is paused."""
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
    last_proven: int | None
    unsaved_s: float | None
    """The work that a running job would lose if its node failed now."""
    activity: Activity | None
    progress: float | None
    """Of a save or a restore, from 0 to 1."""
    cpu_percent: float | None
    memory_bytes: int | None
    time_left_s: float | None
    margin_s: float | None
    margin_reason: str | None
    every_s: float | None
    every_reason: str | None
    warnings: tuple[str, ...]
    dir: str
    workers: tuple[WorkerStatus, ...] | None = None
    trials: tuple[TrialStatus, ...] | None = None
    """Of a sweep, in the order in which they were made."""
    best: TrialStatus | None = None
    conflicts: tuple[str, ...] = ()
    """Of a paused job: the files that it needs as it left them, and somebody else has changed."""
    nodes: tuple[NodeStatus, ...] | None = None
    """This and the next two are for a group that is saved as process images on several nodes."""
    cuts: tuple[CutStatus, ...] | None = None
    recoveries: tuple[RecoveryStatus, ...] | None = None

    @property
    def exit_status(self) -> int:
        """What `ckptorch run` and `--wait` exit with."""
        return exit_status(self.state, self.exit_code)


def exit_status(phase: Phase, exit_code: int | None) -> int:
    if exit_code is not None:
        return exit_code
    return EXIT_FAILURE if phase == "failed" else EXIT_UNFINISHED


class CheckpointInfo(Struct, frozen=True, kw_only=True):
    """A kept checkpoint. `ckptorch checkpoints --json` has the same fields."""

    number: int
    state: Literal["good", "bad"]
    reason: str | None
    proven: bool
    created: float
    logical_bytes: int
    new_bytes: int
    pause_s: float
    durable_s: float
    new_files: tuple[str, ...]


def statuses(
    jobs: Sequence[tuple[JobDirectory, Journal]], queues: Queues | None = None
) -> list[Status]:
    """With at most one query to each scheduler, about those jobs that should be in its queue.

    The journals must be caught up. A sweep's `trials` are left for the caller to fill in.
    """
    queues = queues or Queues()
    unowned: dict[str | None, list[tuple[JobDirectory, Journal]]] = defaultdict(list)
    for job, journal in jobs:
        if journal.state.phase in ACTIVE and not current_owner(job.path):
            unowned[journal.state.scheduler].append((job, journal))
    corrections: dict[Path, tuple[e.Phase, str | None]] = {}
    for scheduler, group in unowned.items():
        ids = [journal.state.scheduler_id for _, journal in group if journal.state.scheduler_id]
        reply = queues.ask(scheduler, ids) if scheduler and ids else None
        for job, journal in group:
            verdict = _without_owner(job, journal.state, reply)
            if verdict == (journal.state.phase, journal.state.reason):
                continue
            # Whatever moved meanwhile explains the scheduler's answer better than a loss would.
            if not current_owner(job.path) and not journal.catch_up():
                corrections[job.path] = verdict
    return [_status(job, journal, corrections.get(job.path)) for job, journal in jobs]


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


def _without_owner(
    job: JobDirectory, state: State, reply: Reply | None
) -> tuple[e.Phase, str | None]:
    if reply and state.scheduler_id:
        if reply.error:
            return "queued", f"Perhaps no longer: {state.scheduler} did not answer. {reply.error}"
        found = reply.found.get(state.scheduler_id) if state.scheduler_id in reply.ids else "queued"
        if found == "out_of_memory":
            return "paused", _KILLED_FOR_MEMORY
        if (
            found in (None, "cancelled")
            and state.phase == "running"
            and _log_blames_memory(job, state)
        ):
            return "cancelled" if found else "paused", _KILLED_FOR_MEMORY
        if found == "cancelled":
            return "cancelled", "Cancelled by the scheduler."
        if isinstance(found, Held):
            return "paused", found.reason
        if found:
            return "queued", state.reason if state.phase == "queued" else "Its allocation was lost."
    if state.phase == "running":
        return "paused", "It was killed, or lost with its node."
    return "paused", "It left the queue without running."


def _is_supervised(job: JobDirectory) -> bool:
    owner = current_owner(job.path)
    return owner is not None and owner.role == "allocation"


def _log_blames_memory(job: JobDirectory, state: State) -> bool:
    """The supervisor may have been killed too, or have taken the kill for a cancellation."""
    with suppress(CkptorchError):  # The backend is not installed on this host.
        if isinstance(scheduler := registry.scheduler(state.scheduler or ""), MemoryReporter):
            log = "\n".join(last_lines(job.log, 50, width=None))
            return scheduler.reports_memory_kill(log.rpartition(e.BEGAN)[2])
    return False


def _command_for_more_memory(job: JobDirectory, state: State) -> str:
    """Nobody knows what the job needs, so this asks for twice what it had."""
    spec, last = job.spec, state.history[-1].memory_bytes if state.history else 0
    per_node, count = (spec.workers.per_node, spec.workers.count) if spec.workers else (1, 1)
    had = spec.resources.memory_bytes or (state.granted_bytes or 0) // per_node
    mib = math.ceil(2 * max(had or _USUAL_MEMORY_BYTES, last // count) / MIB)
    size = f"{math.ceil(mib / 1024)}G" if mib >= 1024 else f"{mib}M"
    key = "controller.resources.memory" if spec.sweep else "resources.memory"
    return f"ckptorch resume {as_argument(job.path)} --set {key}={size}"


def _next_command(path: Path, phase: e.Phase, state: State, *, is_sweep: bool) -> str | None:
    if phase in (*ACTIVE, "completed"):
        return None
    name = as_argument(path)
    if phase in ("paused", "cancelled"):
        return f"ckptorch resume {name}{' --files keep' if state.conflicts else ''}"
    if is_sweep or (state.has_saved_work and not state.checkpoints):
        return None
    if state.exit_code is not None:
        return f"ckptorch logs {name} --stderr"
    if state.has_saved_work and not state.good():
        return f"ckptorch checkpoints {name}"
    if phase == "failed" and (state.restarts or state.unfit_hosts):
        return "ckptorch doctor --on-node"
    if phase == "failed" and state.has_saved_work and state.fruitless_allocations <= 1:
        return f"ckptorch resume {name}"
    return "ckptorch submit JOB.yaml"  # Its settings have to change, and only this reads them.


def _status(
    job: JobDirectory, journal: Journal, correction: tuple[e.Phase, str | None] | None
) -> Status:
    state = journal.state
    phase, reason = correction or (state.phase, state.reason)
    exit_code = state.exit_code
    if state.checkpoints and is_to_delete(job.spec, state) and _is_supervised(job):
        phase, exit_code = "running", None  # Whoever waits for its end expects the space back.
    if phase == "cancelled" and state.ticket and _log_blames_memory(job, state):
        reason = _KILLED_FOR_MEMORY
    if state.needs_more_memory() or reason == _KILLED_FOR_MEMORY:
        next_command: str | None = _command_for_more_memory(job, state)
    else:
        next_command = _next_command(job.path, phase, state, is_sweep=bool(job.spec.sweep))
    now, plan, last = time.time(), state.plan, fallback_point(state)
    proven = max((n for n in state.good() if state.checkpoints[n].proven), default=None)
    time_left_s = unsaved_s = pulse = progress = None
    if phase == "running":
        unsaved_s = max(now - (journal.unsaved_since or now), 0.0)
        if plan and plan.remaining_s is not None:
            time_left_s = max(plan.at + plan.remaining_s - now, 0.0)
        pulse = read_pulse(job.path)
        if pulse and pulse.total_bytes:
            progress = min(pulse.done_bytes / pulse.total_bytes, 1.0)
    spec = job.spec
    workers = spec.workers if spec.workers and not spec.workers.member else None
    has_parts = worker_layout.has_parts(spec)
    return Status(
        name=job.name,
        state=phase,
        exit_code=exit_code,
        reason=reason,
        next_command=next_command,
        engine=state.engine,
        engine_reason=state.engine_why,
        scheduler=state.scheduler,
        scheduler_id=state.scheduler_id and shown_id(state.scheduler_id),
        host=state.host,
        allocations=state.allocations,
        restores=state.restores,
        checkpoints=state.saves,
        last_checkpoint=last,
        last_checkpoint_age_s=max(now - state.checkpoints[last].saved.at, 0) if last else None,
        proven=proven is not None,
        last_proven=proven,
        unsaved_s=unsaved_s,
        activity=pulse.activity if pulse else None,
        progress=progress,
        cpu_percent=pulse.cpu_percent if pulse else None,
        memory_bytes=pulse.memory_bytes if pulse else None,
        time_left_s=time_left_s,
        margin_s=plan.margin_s if plan else None,
        margin_reason=plan.margin_why if plan else None,
        every_s=plan.every_s if plan else None,
        every_reason=plan.every_why if plan else None,
        warnings=tuple(state.warnings),
        dir=str(job.path),
        conflicts=state.conflicts,
        workers=worker_statuses(job, workers, state, phase) if workers else None,
        nodes=node_statuses(workers, state) if workers and has_parts else None,
        cuts=cut_statuses(state) if has_parts else None,
        recoveries=recovery_statuses(state) if has_parts else None,
    )


def open_job(path: Path) -> JobDirectory:
    try:
        return JobDirectory(path)
    except FileNotFoundError:
        raise InputError(f"The job in {path} has been moved or removed.") from None
    except OSError as error:
        raise DamagedError(f"The job in {path} cannot be read: {error.strerror}.") from error


def glance(path: Path) -> tuple[JobDirectory, Journal]:
    return open_job(path), Journal.at_a_glance(path)
