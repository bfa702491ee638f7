"""The median stopping rule of Golovin et al., "Google Vizier" (2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from ckptorch.sweep.policies import Decision, Exhaustive
from ckptorch.sweep.trials import Dismissed, Trial

_FEWEST_PEERS = 3


@dataclass(frozen=True)
class Median:
    total: int
    grace_steps: float
    max_steps: float | None = None

    def decide(self, trials: Sequence[Trial], *, slot_is_free: bool) -> Sequence[Decision]:
        for trial in (each for each in trials if each.is_open):
            step = trial.step
            if step < self.grace_steps or (self.max_steps and step >= self.max_steps):
                continue
            peers = [peer for peer in trials if peer is not trial and peer.step >= step]
            # Not fmean, which raises when a diverging trial's sum overflows.
            averages = [sum(ls) / len(ls) for peer in peers if (ls := _losses_up_to(step, peer))]
            if len(averages) >= _FEWEST_PEERS and min(trial.losses.values()) > median(averages):
                reason = f"Worse than the median of {len(averages)} peers at step {step:g}."
                return [Dismissed(trial.id, reason)]
        return Exhaustive(self.total).decide(trials, slot_is_free=slot_is_free)


def _losses_up_to(step: float, trial: Trial) -> list[float]:
    return [loss for each, loss in trial.losses.items() if each <= step]
