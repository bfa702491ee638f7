"""The batch script for a submission. Pure: no clock and no I/O."""

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptorch.base.units import MIB, MINUTE
from ckptorch.errors import InputError
from ckptorch.sdk.scheduler import Submission
from ckptorch.spec.model import Array
from ckptorch_slurm.options import SlurmOptions

_SHORTEST_AUTO_S = 2 * MINUTE
# Until a save has been measured: a restore and a save at 100 MB/s take a fifth of this.
_USEFUL_S_PER_BYTE = 10 / 100e6

_RESERVED = {
    ("--array", "-a"): "Use the key `array`.",
    ("--wait", "-W"): "Use `ckptorch submit --wait`.",
    ("--test-only",): "Use `ckptorch submit --dry-run`.",
    ("--wrap",): "Use the key `command`.",
    ("--signal",): "Use the key `checkpoint.margin`.",
    ("--clusters", "--cluster", "-M"): "Set SLURM_CLUSTERS for every ckptorch command instead.",
}


@dataclass(frozen=True)
class Script:
    options: tuple[str, ...]
    """For sbatch's command line too, because SBATCH_* variables outrank a script's directives."""
    text: str


def for_job(submission: Submission, extra: Sequence[str] = ()) -> Script:
    options = _options(submission, submission.spec.name, _pattern(submission.log))
    command = shlex.join(submission.command)
    return _script([*options, *extra], command, shlex.quote(str(submission.log)))


def for_array(first: Submission, array: Array) -> Script:
    """The other tasks differ from the `first` only in the number that ends their directory."""
    stem = first.directory.with_suffix("")
    directory = f'{shlex.quote(str(stem))}."$SLURM_ARRAY_TASK_ID"'
    command = " ".join(
        directory if word == str(first.directory) else shlex.quote(word) for word in first.command
    )
    pattern = _pattern(stem)
    options = _options(first, stem.name, pattern and f"{pattern}.%a/{first.log.name}")
    throttle = f"%{array.parallel}" if array.parallel else ""
    options.append(f"--array={_ranges(array.tasks)}{throttle}")
    return _script(options, command, f"{directory}/{first.log.name}")


def time_limits(submission: Submission) -> tuple[int | None, int | None]:
    """The minutes to ask for, and the fewest to accept."""
    spec = submission.spec
    least_s = SlurmOptions.of(spec).time_min_s
    if least_s == "auto":
        guess_s = (spec.resources.memory_bytes or 0) * _USEFUL_S_PER_BYTE
        least_s = max(submission.shortest_useful_s or guess_s, _SHORTEST_AUTO_S)
    most, least = (math.ceil(s / MINUTE) if s else None for s in (spec.walltime_s, least_s))
    return most, min(least, most) if least and most else least


def exclusion(hosts: Iterable[str]) -> list[str]:
    return [f"--exclude={listed}"] if (listed := ",".join(dict.fromkeys(hosts))) else []


def _options(submission: Submission, name: str, output: str | None) -> list[str]:
    spec, (most, least) = submission.spec, time_limits(submission)
    each_node, nodes = spec.node_resources, spec.workers.nodes if spec.workers else 1
    memory = each_node.memory_bytes
    values = {
        "job-name": name,
        "output": output or "/dev/null",
        "open-mode": "append",
        "signal": f"B:USR1@{_warning_s(submission, least or most)}",
        "nodes": nodes,
        "ntasks": nodes,
        "time": most,
        "time-min": least,
        "cpus-per-task": each_node.cpus,
        "mem": memory and f"{math.ceil(memory / MIB)}M",
        "gres": each_node.gpus and f"gpu:{each_node.gpus}",
        "partition": SlurmOptions.of(spec).partition,
        "account": SlurmOptions.of(spec).account,
        "qos": SlurmOptions.of(spec).qos,
    }
    for option in SlurmOptions.of(spec).options:
        _refuse_if_reserved(option)
    return [
        *(f"--{key}={value}" for key, value in values.items() if value),
        "--requeue",
        *SlurmOptions.of(spec).options,
        *exclusion(submission.avoid_hosts),
    ]


def _refuse_if_reserved(option: str) -> None:
    name = option.partition("=")[0] if option.startswith("--") else option[:2]
    for names, advice in _RESERVED.items():
        if name in names:
            raise InputError(f"slurm.options cannot hold {name}. {advice}")


def _warning_s(submission: Submission, shortest_minutes: int | None) -> int:
    """The signal backs up the job's own timer, and SLURM sends it up to 30 s earlier still."""
    lead_s = min(max((shortest_minutes or 60) * MINUTE / 60, 5), 300)
    margin_s = submission.spec.checkpoint.margin_s
    return math.ceil(lead_s if margin_s == "auto" else min(lead_s, max(margin_s, 1)))


def _script(options: list[str], command: str, log: str) -> Script:
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {_directive(option)}" for option in options),
        "trap '' USR1  # The warning may come before ckptorch listens for it.",
        f"exec {command} >>{log} 2>&1",
    ]
    return Script(tuple(options), "\n".join(lines) + "\n")


def _directive(option: str) -> str:
    """sbatch splits directives by rules of its own, in which only quotes protect a space."""
    if re.fullmatch(r"[\w%@:=,./+-]+", option):
        return option
    name, equals, value = option.partition("=") if option[1] == "-" else ("", "", option)
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}{equals}"{escaped}"'


def _pattern(path: Path) -> str | None:
    """The path as sbatch's --output, unless it cannot be written so."""
    text = str(path)
    return text.replace("%", "%%") if text.isprintable() and "\\" not in text else None


def _ranges(numbers: Sequence[int]) -> str:
    """`1-3,5`. Steps are kept short too, as an argument's length is limited."""
    runs: list[range] = []
    for number in numbers:
        last = runs[-1] if runs else None
        if last and (len(last) == 1 or number == last[-1] + last.step):
            runs[-1] = range(last.start, number + 1, number - last[-1])
        else:
            runs.append(range(number, number + 1))
    return ",".join(
        f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) + f":{run.step}" * (run.step > 1)
        for run in runs
    )
