"""Arguments and options that several commands share."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from ckptorch.errors import InputError
from ckptorch.record import index
from ckptorch.record.index import nearby


def _complete_name(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return sorted({path.name for path in index.all_jobs() if path.name.startswith(typed)})


name_argument = click.argument("name", shell_complete=_complete_name)
optional_name_argument = click.argument("name", required=False, shell_complete=_complete_name)
names_argument = click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=_complete_name
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
wait_option = click.option(
    "--wait", is_flag=True, help="Follow the job to its end, and exit with its status."
)
set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Set a key of the job file, such as checkpoint.every=5m. May be repeated.",
)


def select_jobs(names: Iterable[str]) -> list[Path]:
    """Each name is a job's or an array's, or the path of its directory or of its job file."""
    return list(dict.fromkeys(path for name in names for path in _select(name)))


def select_job(name: str) -> Path:
    first, *others = _select(name)
    if others:
        raise InputError(f"{name!r} is an array. Name one of its tasks, such as {first.name!r}.")
    return first


def is_one_job(names: Iterable[str], paths: list[Path]) -> bool:
    """Decides between an object and a list in JSON. An array of one task is still a list."""
    first, *others = names
    return (
        not others and len(paths) == 1 and not paths[0].name.startswith(f"{_locate(first).name}.")
    )


def _select(name: str) -> list[Path]:
    return index.select(str(_locate(name) if _is_job_file(name) else nearby(name) or name))


def _locate(name: str) -> Path:
    if not _is_job_file(name):
        return Path(os.path.abspath(name))
    from ckptorch.jobfile.load import name_in_file

    return index.home(Path(name).parent) / name_in_file(Path(name))


def _is_job_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) and os.path.isfile(name)
