"""Starts, finds and ends the drivers of local jobs. A job's id names its driver's process."""

import os
import shlex
import signal
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec.structs import astuple

from ckptorch.durable import open_private
from ckptorch.errors import SchedulerError
from ckptorch.processes import Identity, python_command
from ckptorch.scheduler import Allocation, Finding, Outlook, QueueState, Submission
from ckptorch.spec.model import JobSpec
from ckptorch_local import driver


class LocalAllocation:
    """Its deadline is the job's own walltime, which nothing enforces: a slow save only overruns."""

    jitter_s = 0.0

    def __init__(self, driver_pid: int) -> None:
        self._driver = Identity.of(driver_pid)
        self.id = _id_of(self._driver)

    def outlook(self) -> Outlook:
        return Outlook()

    def requeue(self, submission: Submission) -> str:
        if not self._driver.is_alive():
            raise SchedulerError("its background process was killed.")
        return self.id


class LocalScheduler:
    priority = 0

    def unavailable(self) -> str | None:
        return None

    def diagnose(self) -> list[Finding]:
        return [Finding(True, "runs jobs in the background on this machine")]

    def describe(self, submission: Submission) -> str:
        command = shlex.join(submission.command)
        return f"# In the background, again while it exits with 75:\n{command}\n"

    def submit(self, submission: Submission) -> str:
        with open(submission.log, "ab", opener=open_private) as log:
            reply = subprocess.run(
                python_command(driver.__name__, *submission.command),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                start_new_session=True,
                check=False,
            )
        if reply.returncode:
            raise SchedulerError(f"The background process did not start. See {submission.log}.")
        return _id_of(Identity.of(int(reply.stdout)))

    def query(self, ids: Collection[str]) -> Mapping[str, QueueState]:
        here = os.uname().nodename
        states: dict[str, QueueState] = {}
        for scheduler_id in ids:
            process = _identity_of(scheduler_id)
            alive = process.is_alive()
            # From another login node there is no telling. On this one, a reboot has ended it.
            if alive or (alive is None and process.host != here):
                states[scheduler_id] = "running"
        return states

    def cancel(self, scheduler_id: str) -> None:
        process = _identity_of(scheduler_id)
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)

    def enclosing_allocation(self, spec: JobSpec) -> Allocation | None:
        parent = os.getppid()
        return LocalAllocation(parent) if os.environ.get(driver.VARIABLE) == str(parent) else None


def _id_of(process: Identity) -> str:
    return ":".join(map(str, astuple(process)))


def _identity_of(scheduler_id: str) -> Identity:
    host, pid_space, pid, started = scheduler_id.rsplit(":", 3)
    return Identity(host, pid_space, int(pid), int(started))
