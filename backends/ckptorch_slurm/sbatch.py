"""Submits a batch script once, even if the controller's reply is lost."""

import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptorch.base.durable import write_atomically
from ckptorch.errors import SchedulerError
from ckptorch.sdk.scheduler import Submission
from ckptorch_slurm import controller
from ckptorch_slurm.commands import run

_SETTLE_S = 3.0
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def submit(
    submission: Submission,
    text: bytes,
    options: Sequence[str],
    *,
    patience_s: float,
    arguments: Sequence[str] = (),
    env: Mapping[str, str] = os.environ,
    cwd: str | None = None,
) -> str:
    """The new job's marked id. That of an array is its first task's."""
    path = _store(submission, text)
    argv = ("sbatch", "--parsable", *options, str(path), *arguments)
    cwd = cwd or submission.spec.workdir
    give_up = time.monotonic() + patience_s
    while True:
        try:
            reply = run(*argv, env=_outside_any_job(env), cwd=cwd if os.path.isdir(cwd) else "/")
            if ids := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;.*)?$", reply, re.MULTILINE):
                return _marked(ids[-1], options)
            raise SchedulerError(f"sbatch gave no job id: {reply[:200]!r}.", transient=True)
        except SchedulerError as error:
            if not error.transient:
                raise
            if accepted := _find_by_script(path, give_up):
                return accepted
            if time.monotonic() > give_up:
                raise


def _store(submission: Submission, text: bytes) -> Path:
    """Under a new name each time, by which the job can be found in the queue."""
    for earlier in submission.directory.glob("sbatch-*.sh"):
        earlier.unlink(missing_ok=True)
    path = submission.directory / f"sbatch-{os.urandom(6).hex()}.sh"
    write_atomically(path, text)
    return path


def _outside_any_job(env: Mapping[str, str]) -> Mapping[str, str]:
    """The new job would inherit, and believe, what SLURM says about the one that submits it."""
    if "SLURM_JOB_ID" not in env:
        return env
    return {
        name: text
        for name, text in env.items()
        if name in _SITE_VARIABLES or not name.startswith(("SLURM_", "SLURMD_"))
    }


def _marked(job_id: str, options: Collection[str]) -> str:
    for option in options:
        if task := re.match(r"--array=(\d+)", option):
            job_id += f"_{task[1]}"
    with suppress(SchedulerError, KeyError):
        return controller.find([job_id])[job_id].marked_id
    return job_id


def _find_by_script(path: Path, give_up: float) -> str | None:
    """Raises if there is no telling, since a second try might then double the job."""
    while True:
        time.sleep(_SETTLE_S)
        try:
            jobs = controller.own_jobs()
        except SchedulerError as error:
            if not error.transient or time.monotonic() > give_up:
                raise
        else:
            return next((job.marked_id for job in jobs if path.name in job.command), None)
