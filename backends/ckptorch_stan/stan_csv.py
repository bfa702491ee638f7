"""CmdStan's output formats, and how to make a segment's pass for those of the whole command."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ckptorch_stan.adaptation import Metric
from ckptorch_stan.arguments import DEFAULTS, Command

_SETTING = re.compile(r"(# +)(\w+) = ")
_ADAPTED = "# Adaptation terminated"
_ELAPSED = "#  Elapsed Time: "


class Reader:
    """Takes a CSV in pieces of any size. A line counts only once its newline has come."""

    def __init__(self) -> None:
        self.header: list[str] = []
        self.columns: list[str] = []
        self.rows: list[list[float]] = []
        """Those that the caller has not yet removed."""
        self.adaptation: list[str] = []
        """The comments that state the step size and the metric."""
        self._in_adaptation = False
        self._torn = bytearray()

    def feed(self, data: bytes) -> None:
        self._torn += data
        if b"\n" not in data:
            return
        whole, _, self._torn = self._torn.rpartition(b"\n")
        for line in whole.decode(errors="surrogateescape").split("\n"):
            if line.startswith("#"):
                self._add_comment(line)
            elif self.columns:
                self._in_adaptation = False
                self.rows.append(list(map(float, line.split(","))))
            else:
                self.columns = line.split(",")

    @property
    def stepsize(self) -> float:
        return float(self.adaptation[1].partition("=")[2])

    def inverse_metric(self, *, dense: bool) -> Metric:
        rows = [
            [float(x) for x in line[1:].replace(",", " ").split()] for line in self.adaptation[3:]
        ]
        return rows if dense else [x for row in rows for x in row]

    def _add_comment(self, line: str) -> None:
        if not self.columns:
            self.header.append(line)
        elif line.startswith(_ELAPSED) and self._in_adaptation:
            self._in_adaptation = False
            self.adaptation.pop()  # The timing begins with an empty comment.
        elif line == _ADAPTED or self._in_adaptation:
            self._in_adaptation = True
            self.adaptation.append(line)


def unconstrained_part(columns: Sequence[str]) -> slice:
    """A diagnostic file has the sampler's columns, then positions, momenta and gradients."""
    start = sum(column.endswith("__") for column in columns)
    return slice(start, start + (len(columns) - start) // 3)


def format_row(row: Sequence[float], sig_figs: int) -> str:
    return ",".join([f"%.{6 if sig_figs < 0 else sig_figs}g"] * len(row)) % tuple(row)


def restated_header(
    lines: Sequence[str], command: Command, changed: Collection[str]
) -> Iterator[str]:
    """With the command's own values for the arguments that a segment `changed`."""
    previous = ""
    for line in lines:
        match = _SETTING.match(line)
        if match and (name := match[2]) in changed and previous != "# data":
            mark = " (Default)" if command[name] == DEFAULTS[name] else ""
            yield f"{match[0]}{command[name]}{mark}"
        else:
            yield line
        previous = line


def restated_config(
    config: dict[str, Any], command: Command, changed: Collection[str]
) -> dict[str, Any]:
    """The same for the JSON of `save_cmdstan_config`."""

    def restate(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return value if name == "data" else restated_config(value, command, changed)
        if name not in changed:
            return value
        if isinstance(value, bool):
            return command.flag(name)
        return command[name] if isinstance(value, str) else type(value)(command[name])

    return {name: restate(name, value) for name, value in config.items()}


def timing(warmup_s: float, sampling_s: float) -> list[str]:
    indent = "#".ljust(len(_ELAPSED))
    return [
        "# ",
        f"{_ELAPSED}{warmup_s:.3f} seconds (Warm-up)",
        f"{indent}{sampling_s:.3f} seconds (Sampling)",
        f"{indent}{warmup_s + sampling_s:.3f} seconds (Total)",
        "# ",
    ]
