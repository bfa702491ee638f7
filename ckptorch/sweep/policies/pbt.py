"""Population based training, in rounds: Jaderberg et al. (2017), with truncation selection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from ckptorch.sweep.policies import Decision, New
from ckptorch.sweep.trials import Allowed, Dismissed, Trial


@dataclass(frozen=True)
class Pbt:
    population: int
    interval: int
    max_steps: int | None
    seed: int

    def decide(self, trials: Sequence[Trial], *, slot_is_free: bool) -> Sequence[Decision]:
        if not trials:
            return [New(self._boundary_after(0))] * self.population
        living = [each for each in trials if each.is_open]
        # Only a paused trial's last step is certain to be that of its checkpoint.
        if not living or not all(each.is_paused and not each.wants_to_run for each in living):
            return []
        ranked = sorted(living, key=lambda each: each.loss_at(each.until or 0) or 0)
        quarter = max(len(ranked) // 4, 1) if len(ranked) > 1 else 0
        donors = [each for each in ranked[:quarter] if not each.lost_work]
        kept = len(ranked) - (quarter if donors else 0)
        until = self._boundary_after(max(each.step for each in living))
        chance = Random(f"{self.seed}/{len(trials)}")
        decisions: list[Decision] = [Allowed(each.id, until) for each in ranked[:kept]]
        for loser in ranked[kept:]:
            donor = chance.choice(donors)
            decisions += [
                Dismissed(loser.id, f"Replaced by a clone of {donor.id}."),
                New(until, donor),
            ]
        return decisions

    def _boundary_after(self, step: float) -> int | None:
        boundary = (math.floor(step / self.interval) + 1) * self.interval
        return boundary if boundary < (self.max_steps or math.inf) else None
