"""Queries and controls jobs, through pyslurm where it works and otherwise through the tools."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress

import msgspec

from ckptorch.sdk import MARK, SchedulerError
from ckptorch.sdk.batch import run_tool
from ckptorch_slurm import bindings
from ckptorch_slurm.bindings import TIMEOUT_S

TRANSIENT = (
    r"unable to contact slurm controller|timed out|connection (refused|reset|failure)|zero bytes"
    r"|temporarily (un|dis)a|standby mode|communication|unexpected (message|missing socket)"
    r"|transport endpoint|try again"
)
# A user's defaults for these tools would filter or reformat their replies.
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_", "SACCTMGR_")

_FIELDS = (
    "JobArrayID State Reason StartTime EndTime PreemptTime RestartCnt Requeue BatchFlag "
    "Partition QOS Command"
)
# A script's path may hold anything that can be typed.
_NEXT_FIELD, _NEXT_RECORD = "\x1f", "\x1e"
_FORMAT = f":{_NEXT_FIELD},".join(_FIELDS.split()) + f":{_NEXT_RECORD}"

_OVER = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
)


class Record(msgspec.Struct, frozen=True):
    """What the controller knows of a job. Times are seconds since 1970."""

    id: str
    """`JOB`, or `ARRAY_TASK`: the job id of an array's last task would name every task."""
    state: str
    reason: str
    started: int | None
    ends: int | None
    preempted: int | None
    restarts: int
    may_requeue: bool
    is_batch: bool
    partition: str
    qos: str
    command: str

    @property
    def marked_id(self) -> str:
        """SLURM reuses job ids, so the path of the job's script is made part of ours."""
        return f"{self.id}{MARK}{hashlib.sha256(os.fsencode(self.command)).hexdigest()[:8]}"

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    @property
    def is_preempted(self) -> bool:
        return self.preempted is not None and self.preempted >= (self.started or 0)


def run(*argv: str, timeout_s: float = TIMEOUT_S) -> str:
    env = {name: text for name, text in os.environ.items() if not name.startswith(_PREFERENCES)}
    env["SLURM_TIME_FORMAT"] = "%s"
    return run_tool(*argv, transient=TRANSIENT, timeout_s=timeout_s, env=env)


def find(ids: Collection[str], timeout_s: float = TIMEOUT_S) -> dict[str, Record]:
    """Those of the jobs that the controller still knows."""
    with suppress(bindings.UnusableError):
        records = msgspec.convert(bindings.call("find", ids, timeout_s=timeout_s), list[Record])
        return {record.id: record for record in records}
    # For several ids, squeue would fetch every job of the cluster.
    records = _squeue(f"--jobs={next(iter(ids))}", timeout_s) if len(ids) == 1 else own_jobs()
    wanted = set(ids)
    return {record.id: record for record in records if record.id in wanted}


def own_jobs() -> list[Record]:
    return _squeue(f"--user={os.getuid()}", TIMEOUT_S)


def cancel(job_id: str) -> None:
    try:
        bindings.call("cancel", [job_id])
    except bindings.UnusableError:
        run("scancel", job_id)


def requeue(job_id: str, *, only_if_running: bool) -> None:
    """A plain requeue also brings back a job that has just been cancelled."""
    try:
        bindings.call("requeue", [job_id], only_if_running)
    except bindings.UnusableError:
        run("scontrol", "requeue", *["Incomplete"] * only_if_running, job_id)


def update(job_id: str, **settings: str | int) -> None:
    """The settings have the names that scontrol gives them."""
    try:
        bindings.call("update", [job_id], settings)
    except bindings.UnusableError:
        run("scontrol", "update", f"JobId={job_id}", *(f"{k}={v}" for k, v in settings.items()))


def _squeue(selection: str, timeout_s: float) -> list[Record]:
    options = ("--noheader", "--all", "--array", "--states=all", f"--Format={_FORMAT}")
    try:
        reply = run("squeue", *options, selection, timeout_s=timeout_s)
    except SchedulerError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    try:
        return [_parse(line) for line in reply.split(f"{_NEXT_RECORD}\n") if line.strip()]
    except ValueError:
        raise SchedulerError(f"squeue's reply cannot be read: {reply[:200]!r}.") from None


def _parse(line: str) -> Record:
    job_id, state, reason, started, ends, preempted, restarts, requeues, batch, *rest = line.split(
        _NEXT_FIELD, len(_FIELDS.split()) - 1
    )
    partition, qos, command = ("" if text == "(null)" else text for text in rest)
    return Record(
        id=job_id.split()[-1],  # With SLURM_CLUSTERS, the cluster's name comes first.
        state=state,
        reason=reason,
        started=_time(started),
        ends=_time(ends),
        preempted=_time(preempted),
        restarts=int(restarts),
        may_requeue=requeues != "0",
        is_batch=batch != "0",
        partition=partition,
        qos=qos,
        command=command,
    )


def _time(text: str) -> int | None:
    return int(text) if text.isdigit() else None
