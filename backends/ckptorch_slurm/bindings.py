"""Calls pyslurm in a process of its own: it exits or crashes where it dislikes its surroundings."""

import functools
import json
import os
import re
from collections.abc import Collection
from importlib import metadata

from ckptorch.base.processes import python_command
from ckptorch.errors import SchedulerError
from ckptorch_slurm.commands import CONFIG_FILES, TIMEOUT_S, run

# pyslurm asks about one job at a time, or fetches every job of the cluster.
_MOST_JOBS = 8

_crashes: list[str] = []


class UnusableError(Exception):
    """The tools are to be used instead. They also word a refusal better."""


def objection() -> str | None:
    """Why pyslurm is not used, or None if it is."""
    return _crashes[0] if _crashes else _mismatch()


def is_installed() -> bool:
    return _installed_version() is not None


def call(
    operation: str, ids: Collection[str], *arguments: object, timeout_s: float = TIMEOUT_S
) -> object:
    # pyslurm takes only numbers, which cannot name an array's waiting task.
    if len(ids) > _MOST_JOBS or not all(map(str.isdigit, ids)) or objection():
        raise UnusableError
    request = json.dumps([operation, [int(each) for each in ids], *arguments])
    try:
        output = run(*python_command(f"{__package__}.worker", request), timeout_s=timeout_s)
        reply = json.loads(output.rstrip().rpartition("\n")[2])
    except (SchedulerError, ValueError) as error:
        _crashes.append(f"it failed: {str(error)[-200:]}")
        raise UnusableError from error
    if "error" in reply:
        raise UnusableError
    return reply["result"]


@functools.cache
def _installed_version() -> str | None:
    try:
        return metadata.version("pyslurm")
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _mismatch() -> str | None:
    if not (version := _installed_version()):
        return "it is not installed."
    if os.environ.get("SLURM_CLUSTERS"):
        return "it does not follow SLURM_CLUSTERS."
    if not any(map(os.path.isfile, filter(None, (os.environ.get("SLURM_CONF"), *CONFIG_FILES)))):
        return "it needs a slurm.conf."
    try:
        slurm = run("squeue", "--version").strip()
    except SchedulerError:
        return None  # On a node without the tools, it is the only way left.
    return None if _release(version) == _release(slurm) else f"{version} does not match {slurm}."


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
