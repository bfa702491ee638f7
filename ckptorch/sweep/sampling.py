"""Chooses a new trial's parameters: from a grid, at random, by TPE, or by changing a parent's."""

import importlib
import math
from collections.abc import Collection, Mapping, Sequence
from random import Random
from typing import Any

from ckptorch.spec.model import Dimension, Sweep
from ckptorch.sweep.trials import Params, Trial

_RESAMPLE = 0.25
_FACTORS = (0.8, 1.2)


def spell(number: float, dimension: Dimension) -> str:
    """Briefly, but with the digits that a narrow range needs, and never outside it."""
    low, high = map(float, dimension.values)
    digits = 6 + max(math.floor(math.log10(max(-low, high) / (high - low))), 0)
    text = f"{number:.{min(digits, 17)}g}"
    return text if low <= float(text) <= high else repr(min(max(number, low), high))


def sample(sweep: Sweep, index: int) -> Params:
    """The trial's place on the grid, and seeded random values for whatever is not on it."""
    chance, drawn = Random(f"{sweep.seed}/{index}"), {}
    for name, dimension in reversed(sweep.space.items()):
        if dimension.kind == "grid" or (dimension.kind, sweep.sampler) == ("choice", "grid"):
            index, position = divmod(index, len(dimension.values))
            drawn[name] = dimension.values[position]
        else:
            drawn[name] = _draw(dimension, chance)
    return {name: drawn[name] for name in sweep.space}


def perturb(
    space: Mapping[str, Dimension], params: Params, mutable: Collection[str], chance: Random
) -> Params:
    return params | {
        name: _draw(dimension, chance)
        if chance.random() < _RESAMPLE
        else _scale(dimension, params[name], chance.choice(_FACTORS))
        for name, dimension in space.items()
        if name in mutable
    }


def _draw(dimension: Dimension, chance: Random) -> str:
    if dimension.kind in ("choice", "grid"):
        return chance.choice(dimension.values)
    if dimension.kind == "int":
        return str(chance.randint(*map(int, dimension.values)))
    low, high = map(float, dimension.values)
    if dimension.kind == "uniform":
        return spell(chance.uniform(low, high), dimension)
    return spell(math.exp(chance.uniform(math.log(low), math.log(high))), dimension)


def _scale(dimension: Dimension, text: str, factor: float) -> str:
    """Within the bounds. A listed value moves to its neighbour."""
    if dimension.kind in ("choice", "grid"):
        position = dimension.values.index(text) + (1 if factor > 1 else -1)
        return dimension.values[min(max(position, 0), len(dimension.values) - 1)]
    low, high = map(float, dimension.values)
    scaled = min(max(float(text) * factor, low), high)
    if dimension.kind == "int":
        return str(math.ceil(scaled) if scaled > float(text) else math.floor(scaled))
    return spell(scaled, dimension)


def suggest(sweep: Sweep, trials: Sequence[Trial], index: int) -> Params:
    """By Optuna's TPE. The study is made anew each time, so there is none to store."""
    optuna = importlib.import_module("optuna")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {name: _distribution(optuna, each) for name, each in sweep.space.items()}
    seed = (sweep.seed * 100_003 + index) % 2**32
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for trial in trials:
        if trial.losses and not trial.wants_to_run:
            params = {name: _read(sweep.space[name], text) for name, text in trial.params.items()}
            loss = math.inf if trial.closed and trial.closed.exit_code else trial.losses[trial.step]
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=space, value=loss)
            )
    suggested = study.ask(space).params
    return {
        name: spell(value, each) if isinstance(value := suggested[name], float) else str(value)
        for name, each in sweep.space.items()
    }


def _distribution(optuna: Any, dimension: Dimension) -> Any:
    kinds = optuna.distributions
    if dimension.kind in ("choice", "grid"):
        return kinds.CategoricalDistribution(dimension.values)
    if dimension.kind == "int":
        return kinds.IntDistribution(*map(int, dimension.values))
    return kinds.FloatDistribution(*map(float, dimension.values), log=dimension.kind != "uniform")


def _read(dimension: Dimension, text: str) -> str | float:
    if dimension.kind in ("choice", "grid"):
        return text
    low, high = map(float, dimension.values)
    return int(text) if dimension.kind == "int" else min(max(float(text), low), high)
