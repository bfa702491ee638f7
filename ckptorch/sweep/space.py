"""Draws parameters, and changes them for a clone. Pure: chance comes in as an argument."""

import json
import math
import re
from collections.abc import Collection, Mapping
from random import Random

from ckptorch.spec.model import Dimension, Sweep

Params = dict[str, str]
"""As the command gets them."""
Value = str | int | float | bool

_RESAMPLE = 0.25
_FACTORS = (0.8, 1.2)
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


def typed(params: Params) -> dict[str, Value]:
    """For JSON: what reads as a number or a truth value is one."""
    return {
        name: json.loads(text) if _JSON_SCALAR.fullmatch(text) else text
        for name, text in params.items()
    }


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
