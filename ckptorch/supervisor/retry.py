"""The retry policy: what follows an exit, a failed restore, a crash or a stop, and which
checkpoints to keep. The same rules serve jobs, groups and sweeps. Pure: no clock and no I/O."""

import signal
from typing import Literal

from msgspec.structs import replace

from ckptorch.base.units import format_duration
from ckptorch.record import events as e
from ckptorch.record.state import State
from ckptorch.record.worker_layout import has_own_members, has_parts, is_member, is_rank
from ckptorch.spec.model import JobSpec

Stop = Literal["deadline", "evicted", "descheduled", "interrupted", "pause", "park", "cancel"]
"""Why a running job has to stop. `descheduled` is a cancellation by the scheduler's own command,
and `park` is a pause that goes ahead even if the save fails."""

# Up to here, starting again on another engine loses little.
LITTLE_WORK_S = 15 * 60

COMPLETED_AFTER_MEMORY_KILL = (
    "The command exited with status 0, but just before, the kernel had killed a process for lack "
    "of memory. Check the results. The checkpoints are kept, for `ckptorch resume --from N`."
)

_MOST_NODES_FOR_A_START = 20
_MOST_HOSTS_NAMED = 5

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP}
_FAULTS |= {signal.SIGFPE, signal.SIGSYS}

# Each `before_` and `after_` function returns how the allocation ends, or None to go on.


def before_allocation(state: State, spec: JobSpec) -> e.Ended | None:
    """An allocation that was killed could not apply the limits at its end, so the next does."""
    at_limit = _at_limit(state, spec, state.least_used_s()) if state.phase == "running" else None
    return at_limit or _no_progress(state, spec)


def before_launch(state: State, spec: JobSpec, last_failure: str) -> e.Ended | None:
    """A job that has saved work never starts again from its beginning."""
    if fallback_point(state) is not None:
        return None
    if state.has_saved_work:
        causes = [kept.bad for kept in state.checkpoints.values() if kept.bad] or [last_failure]
        return e.Ended(
            "failed",
            f"No checkpoint can be restored: {causes[-1].rstrip('.')}. Once the cause is mended, "
            "`ckptorch resume --from N` tries one again. To start anew, `ckptorch rm` the job.",
        )
    # Independent workers each count their own restarts.
    is_independent = has_own_members(spec) and spec.workers and spec.workers.recovery == "worker"
    if state.restarts > spec.limits.retries and not is_independent:
        return e.Ended("failed", f"The job failed before its first checkpoint: {last_failure}")
    return None


def after_exit(status: int, description: str) -> e.Ended:
    if status == 0:
        return e.Ended("completed", exit_code=0)
    return e.Ended("failed", f"The command {description}.", status if status > 0 else 128 - status)


def for_lack_of_memory(failure: e.Ended) -> e.Ended:
    reason = f"It ran out of memory, and the kernel killed one of its processes. {failure.reason}"
    return replace(failure, reason=reason, out_of_memory=True)


def after_setback(
    state: State, spec: JobSpec, setback: e.Setback, *, can_requeue: bool
) -> e.Ended | None:
    """For a failed restore, an unfit node or lost processes. `state` already counts it."""
    reason = setback.reason
    if setback.kind == "unfit":
        return _after_unfit_node(state, spec, reason) if can_requeue else e.Ended("failed", reason)
    if is_rank(spec):  # It must not go back alone: its group decides where all go on from.
        return e.Ended("paused", reason)
    if spec.workers and state.crashes > spec.limits.retries:
        return e.Ended("failed", f"More deaths than limits.retries allows. At the last, {reason}")
    if state.crashes >= _most_crashes(spec):
        return e.Ended("failed", f"The job was lost again and again: {reason}")
    return None


def after_outage(state: State, spec: JobSpec, cause: str, *, can_requeue: bool) -> e.Ended:
    """The storage has failed for longer than an allocation waits. That condemns nothing."""
    reason = f"The storage keeps failing: {cause.rstrip('.')}."
    if can_requeue and state.fruitless_allocations <= spec.limits.retries:
        return e.Ended("queued", reason)
    return e.Ended(
        "paused",
        f"{reason} Once it works, `ckptorch resume` goes on. If only the newest checkpoint cannot "
        "be read, `--from N` goes on from an older one.",
    )


def after_lost_supervisor(spec: JobSpec, setback: e.Setback, losses: int) -> e.Ended | None:
    """For an independent worker whose own supervisor has died `losses` times."""
    if losses <= spec.limits.retries:
        return None
    return e.Ended("failed", f"Worker {setback.worker} was lost again and again: {setback.reason}")


def after_stop(
    state: State,
    spec: JobSpec,
    stop: Stop,
    error: str | None,
    *,
    may_pass: bool,
    used_s: float,
    can_requeue: bool,
) -> e.Ended:
    """`error` is that of the last save, and `may_pass` if it was the storage's. `used_s` is this
    allocation's time, which is not yet in `state`."""
    ended = _after_stop(state, spec, stop, state.used_s + used_s, can_requeue)
    if not error:
        return ended
    failure = f"The last checkpoint failed: {error}"
    is_each_saved_alone = has_own_members(spec) and not has_parts(spec)
    if stop == "deadline" and not (may_pass or state.has_saved_work or is_each_saved_alone):
        return e.Ended("failed", failure)  # Another allocation would only end the same way.
    return replace(ended, reason=f"{ended.reason or ''} {failure}".strip())


def on_request(stop: Stop) -> e.Ended:
    """For a stop that a person asked for, and after which the job is not requeued."""
    if stop in ("cancel", "descheduled"):
        by = "`ckptorch cancel`" if stop == "cancel" else "the scheduler"
        return e.Ended("cancelled", f"Cancelled by {by}.", keeps_ticket=stop == "descheduled")
    if stop in ("pause", "park"):
        return e.Ended("paused", "Paused on request.")
    return e.Ended("paused", "Interrupted by a signal.", keeps_ticket=True)


def is_caused_by(stop: Stop, status: int | None, *, got_term: bool) -> bool:
    """Whether the stop may be what ended the job's processes. None is for no exit status at all."""
    # Ctrl-C reaches only the supervisor. A TERM may have reached all, as at a shutdown, and then
    # even status 0 may be only that of the program's handler.
    was_killed = status is None or status < 0 or status > 128
    return got_term or stop in ("evicted", "descheduled") or (stop == "interrupted" and was_killed)


def is_last_try(state: State, spec: JobSpec, number: int) -> bool:
    """Whether one more failure would mark the checkpoint as bad."""
    return state.checkpoints[number].failures >= spec.limits.retries


def suspects_node(state: State, number: int) -> bool:
    """Whether restores that keep failing are blamed on this node, and not on the checkpoint.

    That is so for the first such node, if the job has never been saved on it.
    """
    has_worked_here = any(kept.host == state.host for kept in state.checkpoints.values())
    return not has_worked_here and not state.checkpoints[number].blamed_host


def is_crash(status: int, *, restored: bool, saved: bool) -> bool:
    """Whether a command's end is an accident to recover from, and not its own result."""
    fatal = -status if status < 0 else status - 128  # A shell reports a signal as 128 + N.
    if fatal == signal.SIGKILL:
        return saved
    return restored and fatal in _FAULTS


def keeps_crashing(state: State, spec: JobSpec) -> bool:
    """A program that crashes wherever it is restored from has a fault of its own."""
    return state.crashes >= _most_crashes(spec) or fallback_point(state) is None


def may_switch_engine(state: State, spec: JobSpec, run_s: float) -> bool:
    proven = any(kept.proven for kept in state.checkpoints.values())
    return spec.engine == "auto" and not proven and run_s < LITTLE_WORK_S


def fallback_point(state: State) -> int | None:
    """The checkpoint that the job would go on from."""
    usable = [n for n in state.good() if state.rewound_to is None or n <= state.rewound_to]
    return max(usable, default=None)


def checkpoint_to_give_up(state: State, spec: JobSpec, setback: e.Setback) -> e.Condemned | None:
    """A checkpoint is marked bad once it is found damaged, or has used up its retries."""
    kept = state.checkpoints.get(setback.number or 0)
    if kept and (setback.kind == "damage" or kept.failures > spec.limits.retries):
        return e.Condemned(kept.saved.number, setback.reason)
    return None


def superseded(state: State, spec: JobSpec) -> list[e.Condemned]:
    """At the first save after `resume --from N`: no fallback may return to those after N."""
    chosen = state.rewound_to
    if chosen is None or is_member(spec):  # A worker's group chooses for it.
        return []
    reason = f"the job went on from checkpoint {chosen} instead"
    return [e.Condemned(number, reason) for number in state.good() if number > chosen]


def expired(state: State, keep: int) -> tuple[int, ...]:
    """The checkpoints to remove. Bad ones stay while they are recent, for `resume --from`."""
    good = state.good()
    if len(good) < keep:
        return ()
    proven = [number for number in good if state.checkpoints[number].proven]
    spared = {*proven[-1:], state.rewound_to}
    return tuple(n for n in sorted(state.checkpoints) if n < good[-keep] and n not in spared)


def _after_stop(state: State, spec: JobSpec, stop: Stop, used_s: float, requeues: bool) -> e.Ended:
    if stop not in ("deadline", "evicted"):
        return on_request(stop)
    if at_limit := _at_limit(state, spec, used_s):
        return at_limit
    if stop == "deadline" and (stalled := _no_progress(state, spec)):
        return stalled
    evicted = stop == "evicted"
    if not requeues:
        return e.Ended("paused", "Out of time. Run or resume it to go on.", evicted=evicted)
    return e.Ended("queued", "Evicted." if evicted else None, evicted=evicted)


def _after_unfit_node(state: State, spec: JobSpec, reason: str) -> e.Ended:
    """The job waits for another node for as long as the scheduler has one to offer."""
    tried = list(dict.fromkeys(state.refusals))
    hosts = ", ".join(tried[-_MOST_HOSTS_NAMED:])
    if len(tried) > _MOST_HOSTS_NAMED:
        hosts += f" and {len(tried) - _MOST_HOSTS_NAMED} more"
    is_repeating = len(state.refusals) - len(tried) > spec.limits.retries
    # No node is known to fit a job that has never been saved. Its settings may be the cause.
    is_hopeless = not state.has_saved_work and len(tried) >= _MOST_NODES_FOR_A_START
    if not (is_repeating or is_hopeless):
        return e.Ended("queued", f"Waiting for a node that fits, unlike {hosts}. {reason}")
    if not state.has_saved_work:
        return e.Ended("failed", reason)
    return e.Ended(
        "paused",
        f"The scheduler offers no node that fits, but only {hosts}. {reason} Nothing is lost: "
        "`ckptorch resume` goes on, once the cause is mended or a fitting node can be had.",
    )


def _most_crashes(spec: JobSpec) -> int:
    """Ends the cycle in which a job falls back, saves anew, and crashes again."""
    return (spec.limits.retries + 1) * (spec.checkpoint.keep + 1)


def _no_progress(state: State, spec: JobSpec) -> e.Ended | None:
    if state.fruitless_allocations <= spec.limits.retries:
        return None
    return e.Ended(
        "failed",
        f"No progress: {state.fruitless_allocations} allocations in a row ended without a new "
        "checkpoint. Give the job more walltime, memory or checkpoint.margin, with "
        "`ckptorch resume --set`.",
    )


def _at_limit(state: State, spec: JobSpec, used_s: float) -> e.Ended | None:
    limits = spec.limits
    if limits.total_time_s is not None and used_s >= limits.total_time_s:
        limit = f"limits.total_time ({format_duration(limits.total_time_s)})"
    elif state.allocations >= limits.allocations:
        limit = f"limits.allocations ({limits.allocations})"
    else:
        return None
    return e.Ended("stopped", f"Reached {limit}. Raise it with `ckptorch resume --set` to go on.")
