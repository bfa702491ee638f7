"""Turns a row of CmdStan's CSV into the contents of an init file."""

import re
from collections.abc import Sequence
from typing import Any

# `a.2:1.3.real` is the real part of a[2].1[3]: a dot is an index, and a colon a slot of a tuple.
_STEP = re.compile(r"([.:])(\w+)")
_COMPLEX_PARTS = {"real": "1", "imag": "2"}


def variables(columns: Sequence[str], values: Sequence[float]) -> dict[str, Any]:
    """CmdStan ignores those that are not parameters, which a CSV does not tell apart."""
    tree: dict[str | int, Any] = {}
    for column, value in zip(columns, values, strict=True):
        name = re.split("[.:]", column)[0]
        if name.endswith("__"):
            continue
        path: list[str | int] = [name]
        for mark, step in _STEP.findall(column):
            path.append(int(_COMPLEX_PARTS.get(step, step)) if mark == "." else step)
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return {str(name): _with_lists(node) for name, node in tree.items()}


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if 1 in node:
        return [_with_lists(node[index]) for index in sorted(node)]
    return {slot: _with_lists(child) for slot, child in node.items()}
