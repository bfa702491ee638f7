"""What steers a sweep. A policy is pure: it looks at the trials, and says what is to happen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ckptorch.sweep.trials import Allowed, Dismissed, Trial


@dataclass(frozen=True)
class New:
    """A trial with fresh parameters, or a clone of `parent` with changed ones."""

    until: float | None = None
    parent: Trial | None = None


Decision = New | Allowed | Dismissed


class Policy(Protocol):
    def decide(self, trials: Sequence[Trial], *, slot_is_free: bool) -> Sequence[Decision]:
        """Called again once these have been applied, until it has nothing more to say."""


@dataclass(frozen=True)
class Exhaustive:
    total: int

    def decide(self, trials: Sequence[Trial], *, slot_is_free: bool) -> Sequence[Decision]:
        return [New()] if slot_is_free and len(trials) < self.total else []
