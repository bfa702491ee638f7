"""Every key of a job file. Loading, `--set`, suggestions and the JSON Schema follow `CORE_KEYS`.

To add a key, add its field and default to `spec.model`, and one entry here. Then renew the schema:
`python -m ckptorch.jobfile.keys > ckptorch/spec/job.schema.json`. A backend declares its own keys
with `ckptorch.sdk.keys`.
"""

import json
import os
import re
import signal
from typing import Any

from ckptorch.base.units import MINUTE
from ckptorch.errors import InputError
from ckptorch.jobfile.names import check_name, plain_spaces
from ckptorch.sdk import keys, registry
from ckptorch.sdk.keys import PATH, PATTERNS, SCRIPT, Key, Kind, duration, integer, items, line
from ckptorch.spec.model import Array
from ckptorch.spec.tree import Node, Text, did_you_mean

MAX_TASKS = 100_000

SHORTHANDS = {"container": "container.image"}
"""Sections that may be given as the value of one of their keys."""

_TASK_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


def _scratch(node: Node) -> object:
    """It may begin with a variable that the node expands, and is then not relative."""
    line(node)
    try:
        path = PATH.read(node)
    except InputError as error:
        raise InputError(f"{error}. $$NAME is expanded on the node") from None
    return str(path) if str(path).startswith("$") else path


def _command(node: Node) -> str | tuple[str, ...]:
    program, *arguments = [keys.text(item) for item in items(node)] or [""]
    if not program.strip():
        raise InputError("it names no program. Write it like `python train.py`")
    if isinstance(node, Text):
        return program
    return (os.path.expanduser(program), *arguments)


def _options(node: Node) -> tuple[str, ...]:
    """An option and its value may be one item, as they are on a command line."""
    lines = [line(item) for item in items(node)]
    pairs = (re.fullmatch(r"(-[\w-]+) +(.*)", each) or each for each in lines)
    return tuple(
        word for each in pairs for word in ([each] if isinstance(each, str) else each.groups())
    )


def _signal(node: Node) -> str:
    value = line(node)
    if value.lower() == "none":
        return "none"
    names = {name[3:]: str(int(number)) for name, number in signal.Signals.__members__.items()}
    for name, number in names.items():
        if value.upper().removeprefix("SIG") in (name, number):
            if name in ("KILL", "STOP"):
                raise InputError(f"no program can catch {name}. Name the signal that makes it save")
            return name
    advice = did_you_mean(value, map(str.lower, names)) or "Write it like USR1, TERM or INT"
    raise InputError(f"{value!r} is not a signal. {advice}")


def _array(node: Node) -> Array:
    value = ",".join(" ".join(line(item).split()) for item in items(node))
    ranges, percent, parallel = re.sub(r" ?([-,:%]) ?", r"\1", value).partition("%")
    if percent and not re.fullmatch(r"0*[1-9][0-9]{0,8}", parallel):
        raise InputError("% must be followed by how many tasks may run at once, as in 1-100%10")
    tasks: set[int] = set()
    listed = 0
    for part in ranges.split(","):
        match = _TASK_RANGE.fullmatch(part)
        if not match:
            raise InputError(f"{part!r} is not a task or a range. Write 1-100%10, 1,3,5 or 0-20:4")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or step == 0:
            raise InputError(
                f"{part!r} has no tasks. Write LOW-HIGH, or LOW-HIGH:STEP as in 0-20:4"
            )
        numbers = range(first, last + 1, step)
        listed += len(numbers)
        if listed > MAX_TASKS:
            raise InputError(f"it has more than {MAX_TASKS} tasks. Split it into several jobs")
        tasks.update(numbers)
    return Array(tuple(sorted(tasks)), int(parallel) if percent else None)


def _check_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        advice = "Write `NAME: value`, with only letters, digits and _ in NAME"
        raise InputError(f"{name!r} cannot name a variable. {advice}. {keys.COMMA_ADVICE}")


def _backend(kind: str) -> Kind:
    """The schema accepts any name, since other packages add engines and schedulers."""
    known = ("auto", *registry.names(kind))

    def read(node: Node) -> str:
        name = keys.word(node)
        return name.lower() if name.lower() in known else name

    return Kind(read, {"type": ("string",), "examples": known})


_NAME = Kind(lambda node: check_name(plain_spaces(keys.text(node))), keys.TEXT_SCHEMA)
_COMMAND = Kind(_command, {**keys.LIST_SCHEMA, "minItems": 1})
_OPTIONS = Kind(_options, keys.LIST_SCHEMA)
_ENVIRONMENT = keys.table(_check_variable, keys.text)
_SIGNAL = Kind(_signal, {"type": ("string", "integer"), "examples": ("USR1", "TERM")})
_ARRAY = Kind(_array, {**keys.LIST_SCHEMA, "examples": ("1-100%10", "1,3,5", "0-20:4")})


_AUTO = {"auto": "auto"}
_NEVER = dict.fromkeys(("never", "no", "off", "false"), "never")
_UNLIMITED = dict.fromkeys(("unlimited", "infinite"))

CORE_KEYS = {
    "name": Key(_NAME, "What the job is known by. Default: the file's stem."),
    "command": Key(_COMMAND, "A string runs in a shell; a list runs as is."),
    "workdir": Key(PATH, "Where the command runs, relative to the job file.", ("cwd", "chdir")),
    "env": Key(_ENVIRONMENT, "Environment variables, as typed.", ("environment",)),
    "setup": Key(SCRIPT, "Shell lines, run at the start of every allocation.", ("modules",)),
    "container.image": Key(PATH, "The Apptainer image that the command runs in."),
    "container.options": Key(_OPTIONS, "Options for `apptainer exec`."),
    "engine": Key(_backend("engine"), "What saves and restores the job."),
    "scheduler": Key(_backend("scheduler"), "What grants allocations."),
    "walltime": Key(
        duration(_UNLIMITED, bare_unit_s=MINUTE),
        "The length of one allocation. A bare number is minutes.",
        ("time", "time_limit"),
        suffix="_s",
    ),
    "profile": Key(keys.WORD, "A named set of defaults: your own, your site's or a shipped one."),
    "array": Key(_ARRAY, "Tasks, as for sbatch --array. Each sees CKPTORCH_TASK."),
    "workers.count": Key(integer(1, 4096), "How many copies of the command run. Each sees RANK."),
    "workers.recovery": Key(
        keys.one_of("worker", "group"), "Whether a worker that dies is restored alone, or with all."
    ),
    "workers.leader": Key(_COMMAND, "A command that starts before the workers."),
    "workers.nodes": Key(integer(1, 4096), "How many nodes the workers are spread over."),
    "workers.spare": Key(integer(0, 4096), "How many more nodes wait to replace a lost one."),
    "resources.cpus": Key(integer(1, 65536), "CPU cores.", ("cores", "cpus_per_task")),
    "resources.memory": Key(
        keys.SIZE, "Memory. G is 2^30; a bare number is MiB.", ("mem", "ram"), suffix="_bytes"
    ),
    "resources.gpus": Key(integer(0, 1024), "GPUs."),
    "checkpoint.every": Key(
        duration(_AUTO | _NEVER),
        "Time between periodic checkpoints: auto, never or a duration.",
        ("interval",),
        suffix="_s",
    ),
    "checkpoint.margin": Key(
        duration(_AUTO), "How long before the deadline the last checkpoint starts.", suffix="_s"
    ),
    "checkpoint.keep": Key(integer(1, 1_000_000), "How many checkpoints are kept."),
    "checkpoint.after_completion": Key(
        keys.one_of("keep", "delete"), "What becomes of the checkpoints of a job that completes."
    ),
    "checkpoint.rehearse": Key(
        keys.choice("auto", "always", "never", yes="always", no="never"),
        "Whether a checkpoint is proven by a trial restore.",
    ),
    "checkpoint.files": Key(PATTERNS, "Globs: more files to save and roll back with the job."),
    "checkpoint.ignore": Key(PATTERNS, "Globs: files never to save or roll back.", ("exclude",)),
    "checkpoint.dir": Key(
        PATH, "Where checkpoints go. Default: the job's directory.", ("directory", "path")
    ),
    "checkpoint.scratch": Key(Kind(_scratch, PATH.schema), "A directory on the node's own disk."),
    "limits.allocations": Key(integer(1, 1_000_000), "The most allocations that the job may use."),
    "limits.retries": Key(integer(0, 1_000_000), "How often a fault is retried."),
    "limits.total_time": Key(
        duration(_UNLIMITED), "The most time over all allocations.", suffix="_s"
    ),
    "signal.send": Key(_SIGNAL, "The signal that makes the program save and exit, or none."),
    "signal.resume": Key(_COMMAND, "The command that resumes. Default: `command` again."),
    "signal.saved_status": Key(integer(0, 255), "The exit status that means saved and unfinished."),
    "hooks.checkpoint": Key(SCRIPT, "Shell lines to run after each checkpoint."),
    "hooks.requeue": Key(SCRIPT, "Shell lines to run when the job is requeued."),
    "hooks.completed": Key(SCRIPT, "Shell lines to run when the job has completed."),
    "hooks.failed": Key(SCRIPT, "Shell lines to run when the job has failed."),
}


def backend_keys() -> dict[str, Key]:
    return {
        f"{section}.{field.removesuffix(key.suffix)}": key
        for section, options in registry.options().items()
        for field, key in options.keys().items()
    }


def job_keys() -> dict[str, Key]:
    return CORE_KEYS | backend_keys()


def json_schema() -> dict[str, Any]:
    """The schema that lets editors complete and check job files."""
    properties: dict[str, Any] = {}
    for name, key in job_keys().items():
        schema = {"description": key.description, **json.loads(json.dumps(key.kind.schema))}
        if name != "command":
            schema["type"].append("null")
            if "enum" in schema:
                schema["enum"].append(None)
        properties[name] = schema
        section, dot, field = name.partition(".")
        if dot:
            empty = {"type": ["object", "null"], "additionalProperties": False, "properties": {}}
            properties.setdefault(section, empty)["properties"][field] = properties.pop(name)
    for section in SHORTHANDS:
        properties[section]["type"].insert(0, "string")
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "ckptorch job file",
        "type": "object",
        "required": ["command"],
        "additionalProperties": False,
        "properties": properties,
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
