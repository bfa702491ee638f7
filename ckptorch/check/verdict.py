"""Compares runs, and gives each engine a verdict. `Report` is the JSON of `ckptorch check --json`.

A restored run must match whatever the plain runs agree on. Text is compared field by field, so
that a timestamp on each line does not hide a wrong value beside it.
"""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from ckptorch.base.units import format_duration
from ckptorch.check.run import STDERR, Output, Run
from ckptorch.spec.model import JobSpec

_WORD = re.compile(rb"[\w.+-]+|\S")
_DIGIT = re.compile(rb"\d")
_MAX_QUOTED_BYTES = 100

Shape = tuple[bytes, ...]
"""A line's words, with an empty one for each that has a digit."""
Verdict = Literal[
    "identical", "nondeterministic", "unverified",
    "differs", "fails", "untested", "unsupported", "unavailable",
]  # fmt: skip

_SURVIVING: tuple[Verdict, ...] = ("identical", "nondeterministic", "unverified")


class EngineResult(Struct, frozen=True, kw_only=True):
    engine: str
    verdict: Verdict
    reason: str
    cycles: int
    image_bytes: int | None
    pause_s: float | None
    restore_s: float | None
    warnings: tuple[str, ...]


class Report(Struct, frozen=True, kw_only=True):
    name: str
    ok: bool
    engine: str | None
    """The engine to use."""
    finished: bool
    """Whether the program reached its end in a plain run."""
    engines: tuple[EngineResult, ...]
    advice: tuple[str, ...]


def judge(engine: str, run: Run, plains: Sequence[Run]) -> EngineResult:
    verdict, reason = _verdict(run, plains)
    return EngineResult(
        engine=engine,
        verdict=verdict,
        reason=reason,
        cycles=len(run.restores_s),
        image_bytes=max((saved.logical_bytes for saved in run.saves), default=None),
        pause_s=statistics.median(saved.pause_s for saved in run.saves) if run.saves else None,
        restore_s=statistics.median(run.restores_s) if run.restores_s else None,
        warnings=tuple(run.warnings),
    )


def summarise(spec: JobSpec, results: Sequence[EngineResult], plain: Run, cycles: int) -> Report:
    """`results` are in the order in which `engine: auto` prefers them."""
    survivors = [each for each in results if each.verdict in _SURVIVING]
    best = next(iter(survivors), None)
    return Report(
        name=spec.name,
        ok=best is not None,
        engine=best.engine if best else None,
        finished=plain.status is not None,
        engines=tuple(results),
        advice=(*_engine_advice(spec, results, best), *_program_advice(best, plain, cycles)),
    )


def stderr_tail(run: Run) -> str:
    errors = run.outputs[STDERR].head if STDERR in run.outputs else b""
    return " | ".join(errors.decode(errors="replace").strip().splitlines()[-2:])[-400:]


def _verdict(run: Run, plains: Sequence[Run]) -> tuple[Verdict, str]:
    if run.problem:
        kind = run.problem.kind
        return kind if kind in ("unsupported", "unavailable") else "fails", run.problem.reason
    comparison = _compare(run, plains)
    if comparison.difference and run.status and run.status != plains[0].status:
        return "fails", f"{comparison.difference}. {stderr_tail(run)}".strip()
    if comparison.difference:
        return "differs", comparison.difference
    if not run.restores_s:
        return "untested", "it ended before it could be saved"
    if comparison.variation:
        return "nondeterministic", f"it survives, and plain runs vary too: {comparison.variation}"
    if run.status is not None and plains[0].status is not None:
        return "identical", "same output, files and exit status as a plain run"
    if comparison.compared_bytes:
        return "identical", f"as far as both ran: {comparison.compared_bytes} bytes since a restore"
    return "unverified", "it survives, but has appended nothing that could be compared"


def _engine_advice(
    spec: JobSpec, results: Sequence[EngineResult], best: EngineResult | None
) -> list[str]:
    verdicts = {each.verdict for each in results}
    advice = []
    if best:
        advice.append(
            f"Set `engine: {best.engine}`, to keep the job off the engine that failed."
            if verdicts & {"fails", "differs"}
            else f"The job can be submitted as it is, and {best.engine} will carry it."
        )
    elif "untested" in verdicts:
        advice.append("Check a run that takes at least a few seconds.")
    elif spec.engine != "auto":
        advice.append("Try the other engines, with --engine auto.")
    elif verdicts == {"unavailable"}:
        advice.append("No engine works here. `ckptorch doctor` says why.")
    else:
        advice.append("If the program can save and resume itself, use `engine: signal`.")
    if "differs" in verdicts:
        advice.append(
            "If a file that differs is written by a static or Go program, list it in "
            "checkpoint.files. If it does not matter, list it in checkpoint.ignore."
        )
    return advice


def _program_advice(best: EngineResult | None, plain: Run, cycles: int) -> list[str]:
    advice = []
    if plain.status:
        advice.append(
            f"The plain run ended with status {plain.status}. {stderr_tail(plain)}".strip()
        )
    if best and best.cycles < cycles:
        advice.append(
            f"It ended after only {best.cycles} of the {cycles} cycles, and some faults come "
            "later. Check a longer run."
        )
    if best and best.verdict == "nondeterministic":
        advice.append(
            "What varies between plain runs could not be compared. If that is more than times "
            "and names, fix the program's seeds and check again."
        )
    if best and plain.status is None:
        advice.append(
            f"Only the first {format_duration(plain.run_s)} were tried. To cover the program's "
            "later stages and its results, check a run with fewer steps, or raise --time."
        )
    return advice


@dataclass
class _Comparison:
    difference: str | None = None
    """The first difference that the plain runs do not explain."""
    variation: str | None = None
    """The first place where plain runs differ from each other."""
    compared_bytes: int = 0
    """How much was compared of what the program wrote after its first checkpoint."""

    def differs(self, how: str) -> None:
        self.difference = self.difference or how

    def varies(self, how: str) -> None:
        self.variation = self.variation or how


def _compare(cycled: Run, plains: Sequence[Run]) -> _Comparison:
    result, runs = _Comparison(), [cycled, *plains]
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
        written_by = sum(name in run.outputs for run in plains)
        # Runs that were cut off stop at different steps, so a file that each step replaces differs.
        if not ended and any(name in run.rewritten for run in plains):
            continue
        if written_by == len(plains) and name in cycled.outputs:
            _compare_file(name, cycled, plains, ended, result)
        elif ended and written_by == len(plains):
            result.differs(f"{name} is missing")
        elif ended and same_names:
            result.differs(f"{name} is not written by a plain run")
    return result


def _compare_file(
    name: str, cycled: Run, plains: Sequence[Run], ended: bool, result: _Comparison
) -> None:
    found, usual = cycled.outputs[name], [run.outputs[name] for run in plains]
    old_bytes = cycled.sizes_at_first_save.get(name, 0)
    length = min(len(each.head) for each in (found, *usual))
    if ended:
        agree = len({each.digest for each in usual}) == 1
        matches = found.digest == usual[0].digest
    else:
        agree = len({each.head[:length] for each in usual}) == 1
        cut_short = cycled.status is not None and found.size < min(each.size for each in usual)
        matches = found.head[:length] == usual[0].head[:length] and not cut_short
    if agree and matches:
        result.compared_bytes += found.size if ended else max(length - old_bytes, 0)
        return
    is_text = not any(b"\0" in each.head for each in usual)
    if is_text:
        whole = ended and all(len(each.head) == each.size for each in (found, *usual))
        _compare_text(name, found, usual, whole, old_bytes, result)
    if agree:
        result.differs(f"{name} has other contents ({found.size} bytes for {usual[0].size})")
    else:
        result.varies(name)


def _compare_text(
    name: str, found: Output, usual: list[Output], whole: bool, old_bytes: int, result: _Comparison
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
        result.compared_bytes += len(line) if position > old_bytes else 0
    if whole and {len(each) for each in versions} == {len(expected)} != {len(lines)}:
        result.differs(f"{name} has {len(lines)} lines for {len(expected)}")


def _shape(line: bytes) -> Shape:
    return tuple(b"" if _DIGIT.search(word) else word for word in _WORD.findall(line))


def _differing(line: bytes, other: bytes) -> set[int]:
    pairs = zip(_WORD.findall(line), _WORD.findall(other), strict=True)
    return {field for field, (one, another) in enumerate(pairs) if one != another}


def _quote(line: bytes) -> str:
    return repr(line.rstrip(b"\n")[:_MAX_QUOTED_BYTES].decode(errors="replace"))
