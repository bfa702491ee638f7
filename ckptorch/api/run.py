"""`ckptorch run`: one allocation in the foreground, perhaps inside the user's own batch script."""

import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ckptorch.api.create import already_ended, open_or_create
from ckptorch.api.job import Job
from ckptorch.control import queueing
from ckptorch.control.queueing import TASK_VARIABLE, task_spec
from ckptorch.control.status import Status
from ckptorch.errors import InputError
from ckptorch.group.collective import Collective
from ckptorch.group.independent import Independent
from ckptorch.group.lockstep import Lockstep
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal, log
from ckptorch.record.lease import STALE_S
from ckptorch.record.worker_layout import has_own_members, has_parts
from ckptorch.sdk import registry
from ckptorch.sdk.scheduler import Allocation, Placement, shown_id
from ckptorch.spec.model import JobSpec
from ckptorch.supervisor.allocation import supervise
from ckptorch.supervisor.single_job import SingleJob
from ckptorch.supervisor.workload import Workload
from ckptorch.sweep.controller import Controller


def run_job(spec: JobSpec, base: Path, on_admission: Callable[[JobDirectory], None]) -> Status:
    """One allocation, here. Needs the main thread."""
    scheduler, allocation = _enclosing_allocation(spec)
    spec = _as_task(spec, allocation)
    job, _ = open_or_create(spec, base, stdin=_redirected_stdin(), runs_here=True)
    last = job.journal().state
    last_id = shown_id(last.scheduler_id or "")
    requeued = allocation is not None and shown_id(allocation.id) == last_id
    if not requeued:
        queueing.refuse_if_running_elsewhere(job, last)

    def admit(journal: Journal) -> bool:
        state = journal.state
        if state.exit_code is not None:
            log.info("%s", already_ended(job, state))
            return False
        if not (requeued and state.ticket):
            if not requeued:
                queueing.refuse_if_queued(job, state)
            queueing.issue_ticket(job, journal, scheduler)
        job.update(spec)
        on_admission(job)
        return True

    wait_s = 1.5 * STALE_S if requeued else 0
    supervise(
        job, spec.walltime_s, allocation, admit, lease_wait_s=wait_s, workload=workload_for(spec)
    )
    return Job(job.path).status()


def workload_for(spec: JobSpec) -> type[Workload]:
    if spec.sweep:
        return Controller
    if has_parts(spec):
        return Collective
    if spec.workers and has_own_members(spec):
        return Lockstep if spec.workers.recovery == "group" else Independent
    return SingleJob


def _enclosing_allocation(spec: JobSpec) -> tuple[str | None, Allocation | None]:
    if spec.scheduler == "auto":
        candidates = registry.schedulers()
    else:
        candidates = {spec.scheduler: registry.scheduler(spec.scheduler)}
    for name, scheduler in candidates.items():
        if allocation := scheduler.enclosing_allocation(spec):
            return name, allocation
    return None, None


def _as_task(spec: JobSpec, allocation: Allocation | None) -> JobSpec:
    """A line of a user's array script runs in every task, and is a job of its own in each."""
    task = allocation.task if isinstance(allocation, Placement) else None
    if task is None and spec.array:
        chosen = os.environ.get(TASK_VARIABLE, "")
        if not chosen.isdecimal() or (task := int(chosen)) not in spec.array.tasks:
            raise InputError(
                f"{spec.name!r} is an array, and `run` runs one job. Submit it, or choose one of "
                f"its tasks: {TASK_VARIABLE}={spec.array.tasks[0]} ckptorch run ..."
            )
    if task is None:
        return spec
    if not spec.array and re.search(rf"[-_.]{task}$", spec.name):  # The script names it already.
        return replace(task_spec(spec, task), name=spec.name, array=None)
    return task_spec(spec, task)


def _redirected_stdin() -> str | None:
    """The file in `ckptorch run -- program < file`. A pipe or terminal cannot be saved."""
    try:
        path = os.readlink("/proc/self/fd/0")
        return path if stat.S_ISREG(os.stat(path).st_mode) else None
    except OSError:
        return None
