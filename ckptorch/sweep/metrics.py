"""Finds a metric in a program's output, as it comes."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ckptorch.spec.model import Metric
from ckptorch.sweep.trials import Point

_NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:nan|inf(?:inity)?)\b)"
# As in `tensor(0.5)`, `np.float64(0.5)` and `'0.5'`.
_WRAPPING = r"""(?:(?:tensor|[Aa]rray|np\.\w+)\(|["'])?"""
# `val/loss` and `train-loss` are not `loss`.
_NAME_BEGINS = r"(?<![\w/.@-])"
_BOOSTING_ROUND = re.compile(r"\s*\[([0-9]+)\]\s")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SEAM_BYTES = 256
_BLOCK_BYTES = 1 << 22


class Parser:
    """Takes lines in order. Without a step to read, it counts the reports from `first_step`."""

    def __init__(self, metric: Metric, first_step: float = 1) -> None:
        self._metric = metric
        self._count = first_step - 1
        self._step: float | None = None
        named = rf"""{_NAME_BEGINS}{re.escape(metric.name)}["']?\s*[=:]\s*{_WRAPPING}({_NUMBER})"""
        self._value_pattern = re.compile(metric.pattern or named)
        # A sign needs a separator before it: `epoch-3.pt` is not step -3.
        self._step_pattern = metric.step and re.compile(
            rf"""{_NAME_BEGINS}(?i:{re.escape(metric.step)})(?!-)["']?\s*[=:]?\s*\[?"""
            rf"{_WRAPPING}({_NUMBER})"
        )

    def feed(self, line: str) -> Point | None:
        step, value = self._from_json(line) or self._from_text(_ESCAPE.sub("", line))
        if step is not None and math.isfinite(step):
            self._step = step  # It may stand on a line of its own, before the value.
        if value is None:
            return None
        self._count += 1
        if self._step is not None:
            return self._step, value
        return None if self._metric.step else (self._count, value)

    def _from_json(self, line: str) -> tuple[float | None, float | None] | None:
        if self._metric.pattern or not line.lstrip().startswith("{"):
            return None
        try:
            fields = dict(_flatten(json.loads(line), ""))
        except (ValueError, RecursionError):
            return None
        name = self._metric.name
        # JSON has no nan, and most writers put null for it.
        value = math.nan if fields.get(name, 0) is None else _number(fields.get(name))
        return _number(fields.get(self._metric.step or "")), value

    def _from_text(self, line: str) -> tuple[float | None, float | None]:
        found = self._value_pattern.search(line)
        groups = found.groupdict() if found else {}
        value = None
        if found:
            unnamed = (
                n for n in range(1, found.re.groups + 1) if n != found.re.groupindex.get("step")
            )
            value = _number(groups["value"] if "value" in groups else found[next(unnamed, 0)])
        if "step" in groups:
            return _number(groups["step"]), value
        step = (self._step_pattern and self._step_pattern.search(line)) or (
            found and _BOOSTING_ROUND.match(line)
        )
        return _number(step[1]) if step else None, value


class Reader:
    """Follows a file that a rollback may cut short and write again."""

    def __init__(self, path: Path, metric: Metric, first_step: float = 1) -> None:
        self.path = path
        self._new_parser = partial(Parser, metric, first_step)
        self._parser = self._new_parser()
        self._offset = 0
        self._seam = b""

    def read(self, *, to_the_end: bool = False) -> dict[float, float]:
        """Values by step, from the lines that are new. A line counts once it has ended."""
        points: dict[float, float] = {}
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            start = self._offset - len(self._seam)
            if os.pread(file.fileno(), len(self._seam), start) != self._seam:
                self._parser, self._offset, self._seam = self._new_parser(), 0, b""
            while block := os.pread(file.fileno(), _BLOCK_BYTES, self._offset):
                is_last = len(block) < _BLOCK_BYTES
                end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
                if (is_last and to_the_end) or not (end or is_last):
                    end = len(block)
                lines = (line.decode(errors="replace") for line in block[:end].splitlines())
                points.update(filter(None, map(self._parser.feed, lines)))
                self._offset += end
                self._seam = (self._seam + block[:end])[-_SEAM_BYTES:]
                if is_last:
                    break
        return points


def _flatten(fields: dict[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _number(value: object) -> float | None:
    if isinstance(value, str | int | float):
        with suppress(ValueError, OverflowError):
            return float(value)
    return None
