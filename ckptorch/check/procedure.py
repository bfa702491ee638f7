"""The runs that make up a check, and their order."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base.paths import remove_tree
from ckptorch.base.units import format_duration
from ckptorch.check.outputs import STDERR, STDOUT
from ckptorch.check.report import EngineResult, Report, judge, last_words, summarise
from ckptorch.check.run import Order, Run
from ckptorch.check.worker import carry_out
from ckptorch.errors import CkptorchError, InputError
from ckptorch.sdk import registry
from ckptorch.spec.model import JobSpec

# A restored program is taken for hung only far beyond what a plain run needed.
_PATIENCE_S = 30.0
_SLOWEST_FACTOR = 4

_MOST_CONTROLS = 2
_LEAST_SUSPENSION_S = 1.5
_MOST_SUSPENSION_S = 60.0
_FAILED_START_S = 1.0
_SAVES_IN_A_RUN = 6
_LEAST_BETWEEN_SAVES_S = 0.5
_FAULTS = ("differs", "fails")

Progress = Callable[[str], None]


def check_job(
    spec: JobSpec,
    *,
    cycles: int,
    time_s: float,
    writable: Sequence[str] | None,
    progress: Progress,
) -> Report:
    """`time_s` limits a plain run. With None for `writable`, there is no sandbox."""
    if spec.workers:
        raise InputError(
            "`check` tries a single process. To try one worker alone, add "
            "--set workers=null --set env.RANK=0 --set env.WORLD_SIZE=1."
        )
    engines = _engines(spec)
    _check_places(spec, writable)
    root = Path(os.path.realpath(tempfile.mkdtemp(prefix="ckptorch-", dir=spec.checkpoint.scratch)))
    places = None if writable is None else tuple(map(os.path.abspath, writable))
    order = Order(spec=spec, place=str(root / "run"), writable=places, last_s=time_s)
    try:
        progress(f"a plain run, for up to {format_duration(time_s)}")
        plains = [_first_run(order)]
        runs = {name: _cycle(order, name, cycles, plains[0], progress) for name in engines}
        for _ in range(_MOST_CONTROLS):
            doubtful = [
                run for name in runs for run in runs[name] if _is_in_doubt(name, run, plains)
            ]
            if doubtful:
                progress("another plain run, to see what varies by itself")
                plains.append(_carry_out(_control(order, cycles, plains[0], doubtful)))
    finally:
        remove_tree(root)
    return summarise(spec, [_worst(name, runs[name], plains) for name in runs], plains[0], cycles)


def _engines(spec: JobSpec) -> list[str]:
    if spec.engine != "auto":
        if not registry.engine(spec.engine).is_exact:
            raise InputError(
                f"Under the engine {spec.engine}, results are valid but not identical to a plain "
                "run's, so `check` cannot compare them. To try the others, add --engine auto."
            )
        return [spec.engine]
    return [name for name, engine in registry.engines().items() if engine.priority is not None]


def _check_places(spec: JobSpec, writable: Sequence[str] | None) -> None:
    for directory in (spec.workdir, spec.checkpoint.scratch, *(writable or ())):
        if not os.path.isdir(directory):
            raise InputError(f"{directory} is not a directory.")
    command = [spec.command] if isinstance(spec.command, str) else spec.command
    texts = [*command, spec.setup or "", *spec.env.values()]
    if writable is None and any(spec.workdir in text for text in texts):
        raise InputError(
            f"The job names {spec.workdir} in full, so in a copy it could still change the real "
            "files. Use relative paths."
        )


def _carry_out(order: Order) -> Run:
    run = carry_out(order)
    if run.trouble and run.trouble.kind == "bad input":
        raise InputError(run.trouble.reason)
    if run.trouble and run.trouble.kind == "no sandbox":
        raise CkptorchError(
            f"No sandbox is possible here ({run.trouble.reason}), so nothing was run. --no-sandbox "
            "runs the program in a copy of its working directory; what it writes elsewhere is real."
        )
    return run


def _first_run(order: Order) -> Run:
    run = _carry_out(order)
    said = b"".join(run.outputs[name].head for name in (STDOUT, STDERR) if name in run.outputs)
    confined = order.writable is not None
    if run.status and (run.run_s < _FAILED_START_S or b"read-only file system" in said.lower()):
        hint = (
            " The sandbox has no network, and takes writes only in the working directory and in "
            "those given with --writable."
        )
        raise InputError(
            f"The program fails even under no engine, with status {run.status}: "
            f"{last_words(run).rstrip('.') or 'no message'}.{hint if confined else ''}"
        )
    return run


def _cycle(order: Order, engine: str, cycles: int, plain: Run, progress: Progress) -> list[Run]:
    written = sum(output.size for output in plain.outputs.values())
    order = replace(
        order,
        engine=engine,
        stops=cycles,
        slice_s=_slice_s(plain, cycles),
        last_s=_PATIENCE_S + _SLOWEST_FACTOR * plain.run_s,
        save_every_s=_save_every_s(engine, plain),
        goal_bytes=written if plain.status is None else None,
    )
    progress(f"{engine}: stopping and restoring it {cycles} times")
    run = _carry_out(order)
    if len(run.restores_s) < cycles and not run.trouble and run.status == plain.status:
        progress(f"{engine}: it ended too soon; again, with less time between the stops")
        share = max(len(run.restores_s), 1) / cycles
        return [run, _carry_out(replace(order, slice_s=order.slice_s * share / 2))]
    return [run]


def _worst(engine: str, runs: Sequence[Run], plains: Sequence[Run]) -> EngineResult:
    """A run that went wrong is not to be replaced by a luckier one."""
    results = [judge(engine, run, plains) for run in runs]
    return max(results, key=lambda each: (each.verdict in _FAULTS, each.cycles))


def _slice_s(plain: Run, cycles: int) -> float:
    """A program runs on a little before each save, so one that ends needs time to spare."""
    return plain.run_s / (cycles + 1) * (1 if plain.status is None else 0.7)


def _save_every_s(engine: str, plain: Run) -> float | None:
    """For the time to spare, in which the program may reach a state that cannot be saved."""
    if plain.status is None or not registry.images_processes(engine):
        return None
    return max(plain.run_s / _SAVES_IN_A_RUN, _LEAST_BETWEEN_SAVES_S)


def _is_in_doubt(engine: str, run: Run, plains: Sequence[Run]) -> bool:
    """Whether it differs in a way that may yet prove to be the program's own."""
    return not run.trouble and judge(engine, run, plains).verdict in _FAULTS


def _control(order: Order, cycles: int, plain: Run, doubtful: Sequence[Run]) -> Order:
    """A plain run that comes later than the cycled ones, and takes longer and gets further.

    Any date or duration in which they differ from the first run then differs in this one too.
    """
    delay_s = max(run.elapsed_s for run in doubtful) - plain.run_s
    suspension_s = min(max(delay_s, 0) + _LEAST_SUSPENSION_S, _MOST_SUSPENSION_S)
    last_s = order.last_s if plain.status is None else _PATIENCE_S + _SLOWEST_FACTOR * plain.run_s
    slice_s = _slice_s(plain, cycles)
    return replace(
        order, stops=cycles, slice_s=slice_s, stop_s=suspension_s / cycles, last_s=last_s
    )
