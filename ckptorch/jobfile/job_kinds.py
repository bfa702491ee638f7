"""The kinds of value that only a job has: commands, signals, arrays and scheduler options."""

import os
import re
import signal

from ckptorch.errors import InputError
from ckptorch.jobfile.names import check_name, plain_spaces
from ckptorch.spec.kinds import (
    COMMA_ADVICE,
    LIST_SCHEMA,
    TEXT_SCHEMA,
    Kind,
    items,
    line,
    table,
    text,
    word,
)
from ckptorch.spec.model import Array
from ckptorch.spec.tree import Node, Text, did_you_mean

MAX_TASKS = 100_000

_TASK_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


def _command(node: Node) -> str | tuple[str, ...]:
    program, *arguments = [text(item) for item in items(node)] or [""]
    if not program.strip():
        raise InputError("it names no program. Write it like `python train.py`")
    if isinstance(node, Text):
        return program
    return (os.path.expanduser(program), *arguments)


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
        raise InputError(f"{name!r} cannot name a variable. {advice}. {COMMA_ADVICE}")


def backend(*known: str) -> Kind:
    """An open name: other packages add engines and schedulers."""

    def read(node: Node) -> str:
        name = word(node)
        return name.lower() if name.lower() in known else name

    return Kind(read, {"type": ("string",), "examples": known})


NAME = Kind(lambda node: check_name(plain_spaces(text(node))), TEXT_SCHEMA)
COMMAND = Kind(_command, {**LIST_SCHEMA, "minItems": 1})
ENVIRONMENT = table(_check_variable, text)
SIGNAL = Kind(_signal, {"type": ("string", "integer"), "examples": ("USR1", "TERM")})
ARRAY = Kind(_array, {**LIST_SCHEMA, "examples": ("1-100%10", "1,3,5", "0-20:4")})
