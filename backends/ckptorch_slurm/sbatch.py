"""Writes the batch script for a submission, and hands it to sbatch."""

import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptorch.sdk import MIB, MINUTE, Array, InputError, JobSpec, SchedulerError, Submission, batch
from ckptorch_slurm import controller
from ckptorch_slurm.batch_script.directives import options_of
from ckptorch_slurm.batch_script.job_keys import GPU_OPTIONS, MEMORY_OPTIONS
from ckptorch_slurm.batch_script.launch import STREAM_OPTIONS
from ckptorch_slurm.controller import JobId
from ckptorch_slurm.options import SlurmOptions

_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Defaults that would make sbatch wait for the job's end, or submit it many times.
_DERAILING_VARIABLES = ("SBATCH_WAIT", "SBATCH_ARRAY_INX")
# The reason comes on a line of its own. "job submit limit" is said of every other limit too.
_QUOTA_FULL = r"(Grp|Max)SubmitJob"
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
    stem = first.directory.with_suffix("")
    command, log = batch.task_words(first, "$SLURM_ARRAY_TASK_ID")
    pattern = _pattern(stem)
    options = _options(first, stem.name, pattern and f"{pattern}.%a/{first.log.name}")
    throttle = f"%{array.parallel}" if array.parallel else ""
    ranges = ",".join(map(_range_text, batch.task_ranges(array.tasks)))
    return _script([*options, f"--array={ranges}{throttle}"], " ".join(command), log)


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
    slurm = SlurmOptions.of(spec)
    workers, each_node = spec.workers, spec.node_resources
    nodes = workers.nodes + workers.spare if workers else 1
    memory = each_node.memory_bytes
    values: dict[str, object] = {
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
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
    }
    more = list(slurm.options)
    if spec.script:
        values, more = _for_users_script(spec, values)
    for option in more:
        _refuse_if_reserved(option)
    return [
        *(f"--{key}={value}" for key, value in values.items() if value),
        "--requeue",
        *["--no-kill"] * submission.outlasts_nodes,
        *more,
        *exclusion(submission.avoid_hosts),
    ]


def _for_users_script(
    spec: JobSpec, values: dict[str, object]
) -> tuple[dict[str, object], list[str]]:
    """Reconciles the options that follow from a job's keys with those that its script gave."""
    given = options_of(spec)
    # The script is to see SLURM_NTASKS only if it asks for tasks. SBATCH_ERROR is the script's too.
    values = values | {"ntasks": None, "error": values["output"]}
    if given.keys() & GPU_OPTIONS:
        values["gres"] = None
    unwanted = [*STREAM_OPTIONS, "nodes"]
    # A key that has been set since replaces what only an option could say, such as --mem-per-cpu.
    unwanted += MEMORY_OPTIONS if values["mem"] else ()
    unwanted += (name for name in ("time", "time-min") if values[name])
    kept = ((name, value) for name, value in given.items() if name not in unwanted)
    return values, [f"--{name}" if value is None else f"--{name}={value}" for name, value in kept]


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
    # Where sh is dash, it would drop the functions that bash has exported, such as `module`.
    has_functions = any(name.startswith("BASH_FUNC_") for name in os.environ)
    lines = [
        "#!/bin/bash" if has_functions else "#!/bin/sh",
        *(f"#SBATCH {_directive(option)}" for option in options),
        "trap '' USR1  # The warning may come before ckptorch listens for it.",
        *_exports(options),
        f"exec {command} >>{log} 2>&1",
    ]
    return Script(tuple(options), "\n".join(lines) + "\n")


def _exports(options: Sequence[str]) -> list[str]:
    """A job without the submitter's environment still has to find ckptorch and its command."""
    given = (each.partition("=")[2] for each in options if each.startswith("--export="))
    *_, listed = os.environ.get("SBATCH_EXPORT") or "ALL", *given
    names = [item.partition("=")[0] for item in listed.split(",")]
    return [] if "ALL" in map(str.upper, names) else batch.essential_exports(but=names)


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


def _range_text(tasks: range) -> str:
    if len(tasks) == 1:
        return str(tasks[0])
    return f"{tasks[0]}-{tasks[-1]}" + (f":{tasks.step}" if tasks.step > 1 else "")


def submit(
    submission: Submission,
    script: Script,
    patience_s: float,
    arguments: Sequence[str] = (),
    env: Mapping[str, str] = os.environ,
    cwd: str | None = None,
    quota_patience_s: float = 10.0,
) -> JobId:
    """The id of an array is its first task's."""
    path = batch.store_script(submission, "sbatch", os.fsencode(script.text))
    argv = ("sbatch", "--parsable", *script.options, str(path), *arguments)
    env = {name: text for name, text in env.items() if name not in _DERAILING_VARIABLES}
    env, cwd = _outside_any_job(env), cwd or submission.spec.workdir
    cwd = cwd if os.path.isdir(cwd) else "/"

    def send() -> str:
        reply = batch.run_tool(*argv, transient=controller.TRANSIENT, env=env, cwd=cwd)
        pattern = r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S*))?$"
        if ids := re.findall(pattern, reply, re.MULTILINE):
            number, cluster = ids[-1]
            return str(_marked(JobId(number, cluster=cluster), script.options))
        raise SchedulerError(f"sbatch gave no job id: {reply[:200]!r}.", transient=True)

    def find() -> str | None:
        for cluster in (env.get("SLURM_CLUSTERS") or env.get("SBATCH_CLUSTERS", "")).split(","):
            for job in controller.own_jobs(cluster):
                if path.name in job.command:
                    return str(JobId(job.id, job.digest, cluster))
        return None

    return JobId.parse(
        batch.submit_once(
            send, find, patience_s, quota_full=_QUOTA_FULL, quota_patience_s=quota_patience_s
        )
    )


def _outside_any_job(env: Mapping[str, str]) -> Mapping[str, str]:
    """The new job would inherit, and believe, what SLURM says about the one that submits it."""
    if "SLURM_JOB_ID" not in env:
        return env
    return {
        name: text
        for name, text in env.items()
        if name in _SITE_VARIABLES or not name.startswith(("SLURM_", "SLURMD_"))
    }


def _marked(job: JobId, options: Collection[str]) -> JobId:
    for option in options:
        if task := re.match(r"--array=(\d+)", option):
            job = job._replace(shown=f"{job.shown}_{task[1]}")
    with suppress(SchedulerError, KeyError):
        return job._replace(digest=controller.find([job.shown], job.cluster)[job.shown].digest)
    return job
