"""When to save: the margin before the deadline, and the interval. Pure: no clock and no I/O."""

import math

from ckptorch.base.units import format_duration, format_size
from ckptorch.record.events import Planned, Saved
from ckptorch.record.state import State
from ckptorch.spec.model import CheckpointPolicy

# Until a save has been measured.
_ASSUMED_BYTES_PER_S = 100e6
_ASSUMED_OVERHEAD_S = 0.5

# Counted as one interruption seen, so that a job that has had none still saves.
_ASSUMED_TIME_BETWEEN_INTERRUPTIONS_S = 12 * 3600

_MOST_OVERHEAD = 0.02
_FIRST_SAVE_S = 30.0
_SHORTEST_INTERVAL_S = 10.0
_SHORTEST_RUN_S = 0.5
_SPARE_SHARE = 0.05
_RECENT = 3


def plan(
    policy: CheckpointPolicy,
    state: State,
    *,
    memory_bytes: int,
    elapsed_s: float,
    remaining_s: float | None,
    jitter_s: float,
    restart_s: float = 0.0,
) -> Planned:
    if remaining_s is None:
        margin_s, margin_why = None, "no deadline"
    elif policy.margin_s == "auto":
        margin_s, margin_why = _margin(state, memory_bytes, elapsed_s + remaining_s, jitter_s)
    else:
        margin_s, margin_why = policy.margin_s, "set in the job file"
    if policy.every_s == "auto":
        every_s, every_why = _interval(state, memory_bytes, state.used_s + elapsed_s, restart_s)
        return Planned(remaining_s, margin_s, margin_why, every_s, every_why)
    fixed_s = None if policy.every_s == "never" else policy.every_s
    return Planned(remaining_s, margin_s, margin_why, fixed_s, "set in the job file")


def time_to_stop(deadline: float, margin_s: float, running_since: float) -> float:
    """However short the allocation, the job gets some of it: otherwise it would never end."""
    return max(
        deadline - margin_s, running_since + max(_SHORTEST_RUN_S, (deadline - running_since) / 4)
    )


def save_cost_s(state: State, memory_bytes: int) -> float:
    """The slowest of the recent saves, scaled up if the job has grown since."""
    return _slowest(state.history[-_RECENT:], memory_bytes)


def shortest_useful_allocation_s(state: State) -> float | None:
    """One in which restoring and saving take at most a fifth."""
    if not state.history:
        return None
    cost_s = save_cost_s(state, state.history[-1].memory_bytes)
    return 5 * (1.5 * cost_s + (state.restore_s or cost_s))


def _slowest(saves: list[Saved], memory_bytes: int) -> float:
    return max(
        (
            max(s.durable_s, s.pause_s) * max(1, memory_bytes / max(s.memory_bytes, 1))
            for s in saves
        ),
        default=_ASSUMED_OVERHEAD_S + memory_bytes / _ASSUMED_BYTES_PER_S,
    )


def _margin(state: State, memory: int, length_s: float, jitter_s: float) -> tuple[float, str]:
    usual_s = save_cost_s(state, memory)
    # Where it costs little, leave time for three tries at a save that stores everything anew.
    generous_s = min(3 * _slowest(state.history, memory) + 60, _SPARE_SHARE * length_s)
    basis = "measured" if state.history else "assumed"
    why = (
        f"a save of {format_size(memory)} takes {format_duration(usual_s)} ({basis}), "
        f"plus time to spare and {format_duration(jitter_s)} for the scheduler"
    )
    return max(1.5 * usual_s, generous_s) + jitter_s, why


def _interval(state: State, memory: int, exposure_s: float, restart_s: float) -> tuple[float, str]:
    if not state.history:
        return _FIRST_SAVE_S, "the first save comes early, to find out whether it can be restored"
    cost_s = save_cost_s(state, memory) + restart_s
    between_s = (exposure_s + _ASSUMED_TIME_BETWEEN_INTERRUPTIONS_S / (1 + state.interruptions)) / (
        1 + state.interruptions
    )
    optimum_s = math.sqrt(2 * cost_s * between_s)
    why = f"a save{' with its restart' if restart_s else ''} takes {format_duration(cost_s)}"
    if optimum_s < cost_s / _MOST_OVERHEAD:
        return max(cost_s / _MOST_OVERHEAD, _SHORTEST_INTERVAL_S), f"{why}; held to 2% overhead"
    why += (
        f", and an interruption is expected every {format_duration(between_s)} "
        f"({state.interruptions} seen); Young/Daly"
    )
    return max(optimum_s, _SHORTEST_INTERVAL_S), why
