"""The result of a check. Its fields are the JSON of `ckptorch check --json`."""

import statistics
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ckptorch.base.units import format_duration
from ckptorch.check.comparison import compare
from ckptorch.check.outputs import STDERR
from ckptorch.check.run import Run
from ckptorch.spec.model import JobSpec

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
    """The one to use."""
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


def last_words(run: Run) -> str:
    errors = run.outputs[STDERR].head if STDERR in run.outputs else b""
    return " | ".join(errors.decode(errors="replace").strip().splitlines()[-2:])[-400:]


def _verdict(run: Run, plains: Sequence[Run]) -> tuple[Verdict, str]:
    if run.trouble:
        kind = run.trouble.kind
        return kind if kind in ("unsupported", "unavailable") else "fails", run.trouble.reason
    comparison = compare(run, plains)
    if comparison.difference and run.status and run.status != plains[0].status:
        return "fails", f"{comparison.difference}. {last_words(run)}".strip()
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
            f"The plain run ended with status {plain.status}. {last_words(plain)}".strip()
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
