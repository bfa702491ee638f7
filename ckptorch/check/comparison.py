"""Tells what a restore changed from what changes between any two runs. Pure.

What plain runs agree on is expected of a cycled run too. In text that goes field by field, so
that a time on each line does not hide the loss beside it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckptorch.check.outputs import Output
from ckptorch.check.run import Run

_WORD = re.compile(rb"[\w.+-]+|\S")
_DIGIT = re.compile(rb"\d")
_QUOTED = 100

Shape = tuple[bytes, ...]
"""A line's words, with an empty one for each that has a digit."""


@dataclass
class Comparison:
    difference: str | None = None
    """The first that plain runs do not explain."""
    variation: str | None = None
    """The first place where plain runs differ from each other."""
    compared_bytes: int = 0
    """Of what the program wrote after its first checkpoint."""

    def differs(self, how: str) -> None:
        self.difference = self.difference or how

    def varies(self, how: str) -> None:
        self.variation = self.variation or how


def compare(cycled: Run, plains: Sequence[Run]) -> Comparison:
    result, runs = Comparison(), [cycled, *plains]
    statuses = {run.status for run in plains} - {None}
    if len(statuses) > 1:
        result.varies("the exit status")
    elif cycled.status is not None and cycled.status not in (statuses or {0}):
        usual = f"with {statuses.pop()}" if statuses else "not so soon"
        result.differs(f"it ended with status {cycled.status}, and a plain run {usual}")
    ended = all(run.status is not None for run in runs)
    same_names = all(run.outputs.keys() == plains[0].outputs.keys() for run in plains)
    if ended and not same_names:
        result.varies("the names of its files")
    for name in sorted({name for run in runs for name in run.outputs}):
        holders = sum(name in run.outputs for run in plains)
        # Runs that were cut off are at different steps, and so is a file that each step replaces.
        if not ended and any(name in run.rewritten for run in plains):
            continue
        if holders == len(plains) and name in cycled.outputs:
            _compare_file(name, cycled, plains, ended, result)
        elif ended and holders == len(plains):
            result.differs(f"{name} is missing")
        elif ended and same_names:
            result.differs(f"{name} is not written by a plain run")
    return result


def _compare_file(
    name: str, cycled: Run, plains: Sequence[Run], ended: bool, result: Comparison
) -> None:
    found, usual = cycled.outputs[name], [run.outputs[name] for run in plains]
    old = cycled.sizes_at_first_save.get(name, 0)
    length = min(len(each.head) for each in (found, *usual))
    if ended:
        agree = len({each.digest for each in usual}) == 1
        matches = found.digest == usual[0].digest
    else:
        agree = len({each.head[:length] for each in usual}) == 1
        cut_short = cycled.status is not None and found.size < min(each.size for each in usual)
        matches = found.head[:length] == usual[0].head[:length] and not cut_short
    if agree and matches:
        result.compared_bytes += found.size if ended else max(length - old, 0)
        return
    is_text = not any(b"\0" in each.head for each in usual)
    if is_text:
        whole = ended and all(len(each.head) == each.size for each in (found, *usual))
        _compare_text(name, found, usual, whole, old, result)
    if agree:
        result.differs(f"{name} has other contents ({found.size} bytes for {usual[0].size})")
    else:
        result.varies(name)


def _compare_text(
    name: str, found: Output, usual: list[Output], whole: bool, old: int, result: Comparison
) -> None:
    def lines_of(output: Output) -> list[bytes]:
        return output.head.splitlines(keepends=True)[: None if whole else -1]

    lines, versions = lines_of(found), [lines_of(each) for each in usual]
    expected: list[bytes] = []
    varying: dict[Shape, set[int]] = {}
    for number, (line, *others) in enumerate(zip(*versions, strict=False), 1):
        if unlike := [other for other in others if other != line]:
            result.varies(f"{name}, line {number}: {_quote(line)} or {_quote(unlike[0])}")
            if any(_shape(other) != _shape(line) for other in unlike):
                break  # From here on, lines may not even correspond.
            fields = varying.setdefault(_shape(line), set())
            fields.update(field for other in unlike for field in _differing(line, other))
        expected.append(line)
    position = 0
    for number, (line, wanted) in enumerate(zip(lines, expected, strict=False), 1):
        position += len(line)
        if line != wanted:
            fields = varying.get(shape := _shape(wanted), set())
            if _shape(line) != shape or not fields or not _differing(line, wanted) <= fields:
                result.differs(f"{name}, line {number}: {_quote(line)} for {_quote(wanted)}")
                return
        result.compared_bytes += len(line) if position > old else 0
    if whole and {len(each) for each in versions} == {len(expected)} != {len(lines)}:
        result.differs(f"{name} has {len(lines)} lines for {len(expected)}")


def _shape(line: bytes) -> Shape:
    return tuple(b"" if _DIGIT.search(word) else word for word in _WORD.findall(line))


def _differing(line: bytes, other: bytes) -> set[int]:
    pairs = zip(_WORD.findall(line), _WORD.findall(other), strict=True)
    return {field for field, (one, another) in enumerate(pairs) if one != another}


def _quote(line: bytes) -> str:
    return repr(line.rstrip(b"\n")[:_QUOTED].decode(errors="replace"))
