"""Submitting a job that is given as a file or as Python values."""

import os
from collections.abc import Mapping
from pathlib import Path

from ckptorch.api import arrays
from ckptorch.api.job import Job
from ckptorch.api.launch import submit_job
from ckptorch.errors import InputError
from ckptorch.jobfile.load import folder_of, job_from_mapping, load_job
from ckptorch.jobfile.settings import Overrides
from ckptorch.spec.model import JobSpec

JobSource = str | os.PathLike[str] | Mapping[str, object]


def submit(job: JobSource, overrides: Overrides = (), *, check_engine: bool = True) -> Job:
    """Hand a job to its scheduler. A job of that name that is unfinished goes on.

    `job` is a job file's path, or a mapping of its keys as if from a file in the current
    directory. `overrides` has values by dotted key, or `KEY=VALUE` strings. Without `check_engine`,
    no engine needs to work on this host.
    """
    return submit_job(*resolve(job, overrides), check_engine=check_engine)


def submit_array(
    job: JobSource, overrides: Overrides = (), *, check_engine: bool = True
) -> list[Job]:
    """As `submit`, for a job with the key `array`. Returns all its tasks, in order."""
    return arrays.submit_array(*resolve(job, overrides), check_engine=check_engine)


def resolve(job: JobSource, overrides: Overrides = ()) -> tuple[JobSpec, Path]:
    """The job, and the folder that its directory goes in."""
    if isinstance(job, Mapping):
        return job_from_mapping(job, Path.cwd(), overrides), Path.cwd()
    if not isinstance(job, str | os.PathLike):
        raise InputError("Give a job file's path, or a mapping such as {'command': ['./fit']}.")
    path = Path(os.path.expanduser(job))
    return load_job(path, overrides), folder_of(path)
