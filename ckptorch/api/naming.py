"""A name is unique only within a folder, and that of the current folder wins."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from ckptorch.record import index
from ckptorch.record.jobdir import JobDirectory


def tasks_at(path: Path) -> list[Path]:
    """The jobs that the name of `path` stands for, if it is an array's."""
    prefix = f"{path.name}."
    with suppress(OSError):
        names = (name for name in os.listdir(path.parent) if name.startswith(prefix))
        tasks = (path.parent / name for name in names if name[len(prefix) :].isdecimal())
        return list(filter(JobDirectory.exists_at, tasks))
    return []


def nearby(name: str) -> Path | None:
    """The job or array of the current folder that has this name."""
    with suppress(OSError):
        path = index.home(Path.cwd()) / name
        if path.name == name and (JobDirectory.exists_at(path) or tasks_at(path)):
            return path
    return None


def as_argument(path: Path) -> str:
    """What to type for a job or an array: its name, unless that would mean another."""
    other = nearby(path.name)
    if other and other != path and os.path.realpath(other) != os.path.realpath(path):
        return shlex.quote(str(path))
    return shlex.quote(path.name)
