"""Asynchronous successive halving, by promotion: Li et al., "A System for Massively Parallel
Hyperparameter Tuning" (2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from ckptorch.spec.model import Policy
from ckptorch.sweep.policies import Decision, New
from ckptorch.sweep.trials import Allowed, Dismissed, Trial


def rungs(settings: Policy) -> tuple[int, ...]:
    """The steps at which trials wait. One that is promoted from the last runs to its end."""
    steps = (settings.min_steps * settings.eta**level for level in count())
    return tuple(takewhile(lambda step: step < (settings.max_steps or 0), steps))


@dataclass(frozen=True)
class Asha:
    total: int
    rungs: tuple[int, ...]
    eta: int

    def decide(self, trials: Sequence[Trial], *, slot_is_free: bool) -> Sequence[Decision]:
        tables = {rung: _ranking(trials, rung) for rung in reversed(self.rungs)}
        for rung, table in tables.items():
            if hopeless := self._hopeless(trials, rung, table):
                return hopeless
        if not slot_is_free:
            return []
        for rung, table in tables.items():
            if promotion := self._promotion(rung, table[: len(table) // self.eta]):
                return promotion
        if len(trials) < self.total:
            return [New(self.rungs[0])]
        # With few trials no rung may fill up, and a sweep should still end with a finished one.
        if not any(
            each.wants_to_run or (each.until is None and not each.is_out) for each in trials
        ):
            for rung, table in tables.items():
                if promotion := self._promotion(rung, table):
                    return promotion
        return []

    def _promotion(self, rung: int, candidates: list[Trial]) -> list[Allowed]:
        higher = next((each for each in self.rungs if each > rung), None)
        waiting = (each for each in candidates if each.until == rung and not each.is_out)
        return [Allowed(each.id, higher) for each in waiting if each.loss_at(rung) != math.inf][:1]

    def _hopeless(self, trials: Sequence[Trial], rung: int, table: list[Trial]) -> list[Dismissed]:
        """Those outside the top, even if every trial that still can were to join the rung."""
        ranked = set(table)
        most = self.total - sum(each.is_out and each not in ranked for each in trials)
        return [
            Dismissed(each.id, f"Not promoted from step {rung}.")
            for each in table[max(most // self.eta, 1) :]
            if each.is_open and each.until == rung
        ]


def _ranking(trials: Sequence[Trial], rung: int) -> list[Trial]:
    """Best first. A trial that merely ran on past its own rung has not entered the next."""
    entered = (each for each in trials if each.until is None or each.until >= rung)
    losses = {each: loss for each in entered if (loss := each.loss_at(rung)) is not None}
    return sorted(losses, key=losses.__getitem__)
