"""The HTCondor job that this process runs in: one of ckptorch's, or the user's own."""

import os
import re
import signal
import socket
import time
from contextlib import closing, suppress
from pathlib import Path

from ckptorch import sdk
from ckptorch.sdk import Outlook, SchedulerError, Submission, wait_until
from ckptorch.sdk.transfer import UPLOAD_TIME_FILE
from ckptorch_htcondor import pool
from ckptorch_htcondor.chirp import Chirp
from ckptorch_htcondor.submit_file import AVOID_ATTRIBUTE, EVICTION_SIGNAL, START_VARIABLE, quote


def enclosing_allocation() -> sdk.Allocation | None:
    ad = _read_ad("_CONDOR_JOB_AD")
    if "clusterid" not in ad:
        return None
    pid, _, began = os.environ.get(START_VARIABLE, "").partition(" ")
    if pid in (str(os.getpid()), str(os.getppid())):
        return SubmittedAllocation(ad, float(began))
    return UserAllocation(ad, float(ad.get("jobcurrentstartdate", time.time())))


class _Allocation:
    # HTCondor counts whole seconds, and the job has yet to exit once it is saved.
    jitter_s = 2.0

    def __init__(self, ad: dict[str, str], began: float) -> None:
        self.id = f"{ad['clusterid']}.{ad['procid']}"
        self._ad = ad
        self._end: float | None = None
        with suppress(KeyError, ValueError):  # No limit, or an expression.
            left_s = began + float(ad["allowedexecuteduration"]) - time.time()
            self._end = time.monotonic() + left_s

    def _remaining_s(self) -> float | None:
        return self._end and self._end - time.monotonic()


class SubmittedAllocation(_Allocation):
    """A job of `ckptorch submit`. Its submit description requeues it when it exits with 75.

    A vacate, a hold and a removal look alike from here: the shadow's copy of the ad stays as it
    was, and `remove_kill_sig`, once set, is sent for all three. So each is an eviction, the job is
    saved, and `Scheduler.query` tells which it was.
    """

    def __init__(self, ad: dict[str, str], began: float) -> None:
        super().__init__(ad, began)
        self._evicted = False
        signal.signal(EVICTION_SIGNAL, self._note_eviction)

    def outlook(self) -> Outlook:
        remaining_s = self._remaining_s()
        if remaining_s is not None:
            with suppress(OSError, ValueError):
                remaining_s -= float(Path(_sandbox(), UPLOAD_TIME_FILE).read_text())
        return Outlook(remaining_s, "evicted" if self._evicted else None, next_poll_s=2.0)

    def requeue(self, submission: Submission) -> str:
        if socket.gethostname() in submission.avoid_hosts:
            # Without Chirp the job may come back here, and then fails with the cause.
            with suppress(OSError), closing(Chirp()) as chirp:
                machine = _read_ad("_CONDOR_MACHINE_AD").get("machine", "")
                hosts = filter(None, (self._ad.get(AVOID_ATTRIBUTE.lower()), machine))
                chirp.call("set_job_attr", AVOID_ATTRIBUTE, quote(",".join(hosts)))
        return self.id

    def _note_eviction(self, _number: int, _frame: object) -> None:
        # A hold for overrunning is the job's own fault, so it counts against its retries.
        self._evicted = self._end is None or time.monotonic() < self._end
        signal.raise_signal(signal.SIGTERM if self._evicted else signal.SIGUSR1)


class UserAllocation(_Allocation):
    """A job of the user's own submit file, in which `ckptorch run` was started."""

    def outlook(self) -> Outlook:
        return Outlook(self._remaining_s())

    def requeue(self, submission: Submission) -> str:
        status = str(sdk.EXIT_UNFINISHED)
        if self._ad.get("successcheckpointexitcode") == status:
            return self.id
        if submission.directory.resolve().is_relative_to(Path(_sandbox()).resolve()):
            raise SchedulerError(
                "its checkpoints are in HTCondor's sandbox, which a requeue would empty. "
                "Use `ckptorch submit`, which sends them to the submit host."
            )
        if re.search(rf"\b{status}\b", self._ad.get("onexitremove", "")):
            return self.id
        try:
            self._vacate()
        except SchedulerError as error:
            raise SchedulerError(
                f"{error} Add `on_exit_remove = ExitCode =!= {status}` to the submit file."
            ) from error
        return self.id

    def _vacate(self) -> None:
        # An exit before the signal comes would count as the end of the job.
        signalled: list[int] = []
        name = self._ad.get("removekillsig") or self._ad.get("killsig") or ""
        number = signal.Signals.__members__.get(name, signal.SIGTERM)
        previous = signal.signal(number, lambda number, _: signalled.append(number))
        try:
            pool.vacate(self._ad.get("globaljobid", ""))
            wait_until(lambda: signalled, 60, 0.1)
        finally:
            signal.signal(number, previous)


def _sandbox() -> str:
    return os.environ.get("_CONDOR_SCRATCH_DIR", os.devnull)


def _read_ad(variable: str) -> dict[str, str]:
    """Returns unevaluated attributes by their lower-case names. It needs no bindings."""
    try:
        lines = Path(os.environ[variable]).read_text(errors="replace").splitlines()
    except (KeyError, OSError):
        return {}
    pairs = (line.partition(" = ") for line in lines)
    return {name.lower(): value.strip('"') for name, _, value in pairs}
