"""Every decision about a job's fate, as a function of its state. Pure: no clock and no I/O."""

import signal
from dataclasses import dataclass
from typing import Literal

from ckptorch.base.units import format_duration
from ckptorch.record import events as e
from ckptorch.record.state import State
from ckptorch.spec.model import JobSpec

Stop = Literal["deadline", "evicted", "descheduled", "interrupted", "pause", "cancel"]
"""Why a running job has to stop. `descheduled` is a cancellation by the scheduler's own command."""

# Up to here, starting again on another engine loses little.
LITTLE_WORK_S = 15 * 60

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP}
_FAULTS |= {signal.SIGFPE, signal.SIGSYS}


@dataclass(frozen=True)
class Start:
    pass


@dataclass(frozen=True)
class Restore:
    number: int


def fallback_point(state: State) -> int | None:
    """The checkpoint that the job would go on from."""
    usable = [n for n in state.good() if state.rewound_to is None or n <= state.rewound_to]
    return max(usable, default=None)


def left_behind(state: State, spec: JobSpec) -> list[e.Condemned]:
    """For the first save after an earlier checkpoint was chosen: no fallback may undo that."""
    chosen = state.rewound_to
    if chosen is None or (spec.workers and spec.workers.member):  # Its group chooses for it.
        return []
    reason = f"the job went on from checkpoint {chosen} instead"
    return [e.Condemned(number, reason) for number in state.good() if number > chosen]


def next_attempt(state: State, spec: JobSpec, last_trouble: str) -> Start | Restore | e.Ended:
    if (number := fallback_point(state)) is not None:
        return Restore(number)
    if state.has_saved_work:
        causes = [kept.bad for kept in state.checkpoints.values() if kept.bad] or [last_trouble]
        return e.Ended(
            "failed",
            f"No checkpoint can be restored: {causes[-1].rstrip('.')}. Once the cause is mended, "
            "`ckptorch resume --from N` tries one again. To start anew, `ckptorch rm` the job.",
        )
    if state.restarts > spec.limits.retries:
        return e.Ended("failed", f"The job failed before its first checkpoint: {last_trouble}")
    return Start()


def is_crash(status: int, *, restored: bool, saved: bool) -> bool:
    """Whether a command's end is a mishap to recover from, not its own verdict."""
    fatal = -status if status < 0 else status - 128  # A shell reports a signal as 128 + N.
    if fatal == signal.SIGKILL:
        return saved
    return restored and fatal in _FAULTS


def after_exit(status: int, description: str) -> e.Ended:
    if status == 0:
        return e.Ended("completed", exit_code=0)
    return e.Ended("failed", f"The command {description}.", status if status > 0 else 128 - status)


def after_setback(state: State, spec: JobSpec, setback: e.Setback) -> e.Condemned | None:
    """`state` already counts the setback."""
    kept = state.checkpoints.get(setback.number or 0)
    if kept and (setback.kind == "damage" or kept.failures > spec.limits.retries):
        return e.Condemned(kept.saved.number, setback.reason)
    return None


def crash_budget(spec: JobSpec) -> int:
    """Ends the loop in which a job falls back, saves anew, and crashes again."""
    return (spec.limits.retries + 1) * (spec.checkpoint.keep + 1)


def after_loss(state: State, spec: JobSpec, trouble: str) -> e.Ended | None:
    """For processes that vanished, or a worker that died. `state` already counts that."""
    if spec.workers and state.crashes > spec.limits.retries:
        return e.Ended("failed", f"More deaths than limits.retries allows. At the last, {trouble}")
    if state.crashes >= crash_budget(spec):
        return e.Ended("failed", f"The job was lost again and again: {trouble}")
    return None


def keeps_crashing(state: State, spec: JobSpec) -> bool:
    """A program that crashes wherever it is restored from has a fault of its own."""
    return state.crashes >= crash_budget(spec) or fallback_point(state) is None


def may_switch_engine(state: State, spec: JobSpec, run_s: float) -> bool:
    proven = any(kept.proven for kept in state.checkpoints.values())
    return spec.engine == "auto" and not proven and run_s < LITTLE_WORK_S


def after_unfit_node(state: State, spec: JobSpec, reason: str, *, can_requeue: bool) -> e.Ended:
    hosts = state.unfit_hosts
    if can_requeue and len(hosts) <= spec.limits.retries and len(set(hosts)) == len(hosts):
        return e.Ended("queued", f"Trying another node. {reason}")
    return e.Ended("failed", reason)


def after_stop(
    state: State, spec: JobSpec, stop: Stop, *, used_s: float, can_requeue: bool
) -> e.Ended:
    """`used_s` is this allocation's time, which `state` does not count yet."""
    if stop in ("cancel", "descheduled"):
        by = "`ckptorch cancel`" if stop == "cancel" else "the scheduler"
        return e.Ended("cancelled", f"Cancelled by {by}.", keeps_ticket=stop == "descheduled")
    if stop == "pause":
        return e.Ended("paused", "Paused on request.")
    if stop == "interrupted":
        return e.Ended("paused", "Interrupted by a signal.", keeps_ticket=True)
    if at_limit := _at_limit(state, spec, state.used_s + used_s):
        return at_limit
    if stop == "deadline" and (stalled := no_progress(state, spec)):
        return stalled
    evicted = stop == "evicted"
    if not can_requeue:
        return e.Ended("paused", "Out of time. Run or resume it to go on.", evicted=evicted)
    return e.Ended("queued", "Evicted." if evicted else None, evicted=evicted)


def before_allocation(state: State, spec: JobSpec) -> e.Ended | None:
    """One that was killed could not apply the limits at its end."""
    at_limit = _at_limit(state, spec, state.least_used_s()) if state.phase == "running" else None
    return at_limit or no_progress(state, spec)


def no_progress(state: State, spec: JobSpec) -> e.Ended | None:
    if state.fruitless_allocations <= spec.limits.retries:
        return None
    return e.Ended(
        "failed",
        f"No progress: {state.fruitless_allocations} allocations in a row ended without a new "
        "checkpoint. Give the job more walltime, memory or checkpoint.margin, and submit it again.",
    )


def expired(state: State, keep: int) -> tuple[int, ...]:
    """The checkpoints to remove. Bad ones stay while they are recent, for `resume --from`."""
    good = state.good()
    if len(good) < keep:
        return ()
    proven = [number for number in good if state.checkpoints[number].proven]
    spared = {*proven[-1:], state.rewound_to}
    return tuple(n for n in sorted(state.checkpoints) if n < good[-keep] and n not in spared)


def _at_limit(state: State, spec: JobSpec, used_s: float) -> e.Ended | None:
    limits = spec.limits
    if limits.total_time_s is not None and used_s >= limits.total_time_s:
        limit = f"limits.total_time ({format_duration(limits.total_time_s)})"
    elif state.allocations >= limits.allocations:
        limit = f"limits.allocations ({limits.allocations})"
    else:
        return None
    return e.Ended("stopped", f"Reached {limit}. Raise it and submit the job again to go on.")
