"""Finds jobs by name. The per-user index is only a convenience: losing it loses no job."""

import hashlib
import os
import re
import shlex
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from ckptorch.errors import InputError
from ckptorch.record.jobdir import DEFAULT_HOME, JobDirectory


def home(base: Path) -> Path:
    """Where jobs live whose job file is in `base`."""
    return Path(os.path.abspath(_chosen_home() or base / DEFAULT_HOME))


def remember(path: Path) -> None:
    with suppress(OSError):
        _index().mkdir(mode=0o700, parents=True, exist_ok=True)
        _link(path).symlink_to(path)


def forget(path: Path) -> None:
    with suppress(OSError):
        _link(path).unlink()


def all_jobs() -> list[Path]:
    """Those in $CKPTORCH_HOME if it is set; otherwise those here and in the index."""
    paths = _entries(home(Path.cwd()))
    if not _chosen_home():
        paths += _indexed()
    return _distinct_jobs(paths)


def find(name: str) -> Path:
    """The directory of the job with this name, or at this path."""
    if not (matches := _named(name)):
        raise _no_such_job(name)
    if len(matches) > 1:
        listed = ", ".join(map(str, matches))
        raise InputError(f"Several jobs are named {name!r}. Give one's directory: {listed}")
    return matches[0]


def select(name: str) -> list[Path]:
    """As `find`, but the name of an array stands for all its tasks."""
    if _named(name):
        return [find(name)]
    array = Path(os.path.abspath(name)) if _is_path(name) else home(Path.cwd()) / name
    task = re.compile(rf"{re.escape(array.name)}\.[0-9]+")
    tasks = _distinct_jobs([path for path in _entries(array.parent) if task.fullmatch(path.name)])
    if not tasks and not _is_path(name) and not _chosen_home():
        tasks = _distinct_jobs([path for path in _indexed() if task.fullmatch(path.name)])
    if not tasks:
        raise _no_such_job(name)
    if len(homes := sorted({path.parent for path in tasks})) > 1:
        listed = ", ".join(str(each / name) for each in homes)
        raise InputError(f"Several arrays are named {name!r}. Give one of: {listed}")
    return tasks


def _named(name: str) -> list[Path]:
    if _is_path(name):
        return _distinct_jobs([Path(os.path.abspath(name))])
    matches = _distinct_jobs([home(Path.cwd()) / name])
    if not matches and not _chosen_home():
        matches = _distinct_jobs([path for path in _indexed() if path.name == name])
    return matches


def _no_such_job(name: str) -> InputError:
    close = get_close_matches(name, [path.name for path in all_jobs()], n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return InputError(f"There is no job {name!r}. {guess}`ckptorch status` lists the jobs.")


def _is_path(name: str) -> bool:
    return "/" in name or name in (".", "..")


def _chosen_home() -> str:
    return os.path.expanduser(os.environ.get("CKPTORCH_HOME", ""))


def _index() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "ckptorch", "index-1")


def _link(path: Path) -> Path:
    return _index() / hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def _indexed() -> list[Path]:
    paths = []
    for link in _entries(_index()):
        with suppress(OSError):
            paths.append(link.readlink())
    return paths


def _entries(directory: Path) -> list[Path]:
    try:
        return [directory / name for name in os.listdir(directory) if not name.startswith(".")]
    except OSError:
        return []


def _distinct_jobs(paths: list[Path]) -> list[Path]:
    found: dict[tuple[int, int], Path] = {}
    for path in filter(JobDirectory.exists_at, paths):
        with suppress(OSError):
            status = path.stat()
            found.setdefault((status.st_dev, status.st_ino), path)
    return sorted(found.values(), key=_place_in_a_list)


def _place_in_a_list(path: Path) -> tuple[str, str]:
    """Task 9 comes before task 10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), path.name), str(path)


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
        path = home(Path.cwd()) / name
        if path.name == name and (JobDirectory.exists_at(path) or tasks_at(path)):
            return path
    return None


def as_argument(path: Path) -> str:
    """What to type for a job or an array: its name, unless that would mean another."""
    other = nearby(path.name)
    if other and other != path and os.path.realpath(other) != os.path.realpath(path):
        return shlex.quote(str(path))
    return shlex.quote(path.name)
