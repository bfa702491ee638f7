"""Every key of a sweep file, and the kinds of value that only a sweep has."""

import math
import re

from ckptorch.errors import InputError
from ckptorch.jobfile.job_kinds import NAME
from ckptorch.jobfile.keys import backend_keys, job_keys
from ckptorch.spec.kinds import TEXT_SCHEMA, Key, Kind, integer, items, line, one_of, text
from ckptorch.spec.tree import Node, Table

_DIMENSIONS = one_of("uniform", "loguniform", "int", "choice", "grid")
_CONTROLLER = ("scheduler", "walltime", "resources.", "hooks.completed", "hooks.failed")
_STEPS = integer(1, 10**12)


def _check_parameter(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) or name == "id":
        raise InputError(
            f"{name!r} cannot name a parameter. Use letters, digits and _, and not `id`"
        )


def _dimension(node: Node) -> dict[str, object]:
    if not isinstance(node, Table) or len(node.entries) != 1:
        raise InputError("write it like {uniform: [0, 1]} or {choice: [3, 5, 8]}")
    ((label, listed),) = node.entries
    kind, values = _DIMENSIONS.read(label), tuple(map(text, items(listed)))
    if kind in ("choice", "grid"):
        if not values or len(set(values)) < len(values):
            raise InputError("list each value once, and at least one")
        return {"kind": kind, "values": values}
    try:
        low, high = map(int if kind == "int" else float, values)
    except ValueError:
        numbers = "whole numbers" if kind == "int" else "numbers"
        raise InputError(f"{kind} takes two {numbers}: [LOW, HIGH]") from None
    if not (low < high and math.isfinite(high - low)):
        raise InputError(f"{values[0]} is not below {values[1]}. Write [LOW, HIGH]")
    if kind == "loguniform" and low <= 0:
        raise InputError("loguniform takes bounds above 0. Raise the first, or use uniform")
    return {"kind": kind, "values": values}


def _pattern(node: Node) -> str:
    try:
        groups = re.compile(text(node)).groups
    except re.error as error:
        raise InputError(f"it is no regular expression: {error}. Put it in single quotes") from None
    if not groups:
        raise InputError(r"it captures nothing. Put the value in brackets: 'loss is (\S+)'")
    return text(node)


_LINE = Kind(line, TEXT_SCHEMA)

OWN_KEYS = {
    "space": Key(Kind(_dimension, {"type": ("object",)}, _check_parameter), "The parameters."),
    "metric.name": Key(_LINE, "What the program prints before the value."),
    "metric.goal": Key(one_of("min", "max"), "Which way is better.", ("mode", "direction")),
    "metric.step": Key(_LINE, "What the program prints before the step's number."),
    "metric.file": Key(_LINE, "A file to read instead of stdout."),
    "metric.pattern": Key(Kind(_pattern, TEXT_SCHEMA), "A regular expression.", ("regex",)),
    "policy.name": Key(one_of("none", "median", "asha", "pbt"), "What steers the trials."),
    "policy.max_steps": Key(_STEPS, "A trial that goes past this is stopped."),
    "policy.grace_steps": Key(_STEPS, "median: no trial is stopped before this.", ("grace",)),
    "policy.min_steps": Key(_STEPS, "asha: the first rung."),
    "policy.eta": Key(integer(2, 1000), "asha: one in this many is promoted."),
    "policy.interval": Key(_STEPS, "pbt: the steps between two rounds."),
    "policy.mutable": Key(
        Kind(lambda node: tuple(map(line, items(node))), {"type": ("array",)}),
        "pbt: the parameters that a clone changes.",
    ),
    "sampler": Key(one_of("random", "grid", "tpe"), "What chooses the parameters."),
    "trials": Key(integer(1, 100_000), "How many trials are sampled."),
    "parallel": Key(integer(1, 10_000), "How many run at once."),
    "seed": Key(integer(0, 2**32 - 1), "For the sampler and the policy."),
}


def sweep_keys() -> dict[str, Key]:
    trial = {name: key for name, key in job_keys().items() if name not in ("name", "array")}
    controller = {name: key for name, key in trial.items() if name.startswith(_CONTROLLER)}
    return {
        "name": Key(NAME, "What the sweep is known by. Default: the file's stem."),
        **OWN_KEYS,
        **{f"job.{name}": key for name, key in trial.items()},
        **{f"controller.{name}": key for name, key in (controller | backend_keys()).items()},
    }
