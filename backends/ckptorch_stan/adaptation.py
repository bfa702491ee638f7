"""The arithmetic of Stan's warm-up: its windows, its metric and its step size."""

import math
from collections.abc import Sequence
from operator import mul

from msgspec import Struct

Metric = list[float] | list[list[float]]

_SHORTEST_WARMUP = 20
_PRIOR_DRAWS = 5
_PRIOR_VARIANCE = 1e-3


def windows(num_warmup: int, init_buffer: int, window: int, term_buffer: int) -> list[range]:
    """The iterations, counted from 0, from which each new metric is estimated."""
    end = num_warmup - term_buffer
    # Where the stages don't fit, Stan 2.39 announces a single window, but never closes it.
    if num_warmup < _SHORTEST_WARMUP or not window or init_buffer + window > end:
        return []
    found = [range(init_buffer, init_buffer + window)]
    while (start := found[-1].stop) < end:
        window *= 2
        is_last = start + 3 * window > end  # The one after it would not fit.
        found.append(range(start, end if is_last else start + window))
    return found


class Moments(Struct):
    """Welford's running (co)variance of a window's unconstrained draws."""

    count: int
    mean: list[float]
    scatter: list[list[float]]
    """The lower triangle if `dense`; otherwise one row, the diagonal."""
    dense: bool

    @classmethod
    def empty(cls, dimension: int, *, dense: bool) -> "Moments":
        lengths = range(1, dimension + 1) if dense else [dimension]
        return cls(0, [0.0] * dimension, [[0.0] * length for length in lengths], dense)

    def add(self, draw: Sequence[float]) -> None:
        self.count += 1
        before = [x - mean for x, mean in zip(draw, self.mean, strict=True)]
        self.mean = [mean + step / self.count for mean, step in zip(self.mean, before, strict=True)]
        after = [x - mean for x, mean in zip(draw, self.mean, strict=True)]
        if self.dense:
            self.scatter = [
                [total + weight * step for total, step in zip(row, before, strict=False)]
                for row, weight in zip(self.scatter, after, strict=True)
            ]
        else:
            squares = zip(self.scatter[0], map(mul, before, after), strict=True)
            self.scatter = [[total + square for total, square in squares]]

    def variance(self) -> list[float]:
        scale, ridge = self._regularisation()
        return [scale * total + ridge for total in self.scatter[0]]

    def covariance(self) -> list[list[float]]:
        scale, ridge = self._regularisation()
        indices = range(len(self.mean))
        return [
            [scale * self.scatter[max(i, j)][min(i, j)] + ridge * (i == j) for j in indices]
            for i in indices
        ]

    def _regularisation(self) -> tuple[float, float]:
        """Stan shrinks its estimate towards a small multiple of the identity."""
        weight = self.count / (self.count + _PRIOR_DRAWS)
        return weight / max(self.count - 1, 1), _PRIOR_VARIANCE * (1 - weight)


class DualAveraging(Struct):
    """Follows Stan's search for a step size, from the acceptance statistics that it prints."""

    first: float
    delta: float
    gamma: float
    kappa: float
    t0: float
    count: int = 0
    shortfall: float = 0.0
    log_average: float = 0.0

    def learn(self, accept_stat: float) -> float:
        """Returns the step size to try next."""
        self.count += 1
        miss = self.delta - min(accept_stat, 1)
        self.shortfall += (miss - self.shortfall) / (self.count + self.t0)
        log_next = math.log(10 * self.first) - self.shortfall * math.sqrt(self.count) / self.gamma
        self.log_average += (log_next - self.log_average) * self.count**-self.kappa
        return _exp(log_next)

    @property
    def result(self) -> float:
        return _exp(self.log_average)


def _exp(power: float) -> float:
    # With nothing to sample, every step is accepted and the step size grows without bound.
    return math.exp(min(power, 700))
