"""Stopping and removing a sweep's trials, whether or not its controller lives."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ckptorch.api.job import Job
from ckptorch.errors import InputError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.sweep.board import Board
from ckptorch.sweep.trial_jobs import TrialJobs

_AT_ONCE = 16


def stop_trials(sweep: JobDirectory, stop: Callable[[Job], object]) -> None:
    queued = [
        job for job in trial_jobs(sweep) if JobDirectory(job.directory).journal().state.ticket
    ]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(stop, queued))


def trial_jobs(sweep: JobDirectory) -> list[Job]:
    assert sweep.spec.sweep
    jobs, found = TrialJobs(sweep), []
    for trial in Board(sweep.path, sweep.spec.sweep.metric).trials.values():
        with suppress(InputError):  # It is somebody else's.
            if jobs.exists(trial):
                found.append(Job(jobs.path(trial)))
    return found
