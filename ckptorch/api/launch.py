"""From a job's description to a job: in a scheduler's queue, or here in the foreground."""

import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ckptorch.api.job import Job
from ckptorch.control import queueing
from ckptorch.control.actions import discard
from ckptorch.control.queueing import TASK_VARIABLE, choose_scheduler, task_spec
from ckptorch.control.status import Status
from ckptorch.errors import InputError
from ckptorch.group.independent import Independent
from ckptorch.group.lockstep import Lockstep
from ckptorch.record import index
from ckptorch.record.index import as_argument, tasks_at
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal, log
from ckptorch.record.lease import STALE_S
from ckptorch.record.state import State
from ckptorch.record.worker_layout import has_own_members
from ckptorch.runtime import environment, program, selection
from ckptorch.sdk import registry
from ckptorch.sdk.scheduler import Allocation, ArrayScheduler, Placement, shown_id
from ckptorch.spec.model import JobSpec
from ckptorch.supervisor.allocation import submission, supervise
from ckptorch.supervisor.single_job import SingleJob
from ckptorch.supervisor.workload import Workload
from ckptorch.sweep.controller import Controller
from ckptorch.sweep.trial_jobs import sampled_spec
from ckptorch.transfer.packing import pack


def submit_job(spec: JobSpec, base: Path, *, check_engine: bool = True) -> Job:
    """`base` is the folder of the job file. A job that exists goes on from its last checkpoint."""
    if spec.array:
        raise InputError(f"{spec.name!r} is an array of jobs. Submit it with `submit_array`.")
    scheduler = choose_scheduler(spec)
    job, is_new = open_job(spec, base, check_engine=check_engine)
    with queueing.control(job):
        journal = job.journal()
        if journal.state.exit_code is not None:
            raise InputError(_already_ended(job, journal.state))
        queueing.refuse_if_queued(job, journal.state)
        job.update(spec)
        try:
            queueing.enqueue(job, journal, scheduler)
        except BaseException:
            if is_new:
                discard(job)
            raise
    return Job(job.path)


def describe_submission(spec: JobSpec, base: Path) -> str:
    name, array = choose_scheduler(spec), spec.array
    scheduler, first = registry.scheduler(name), task_spec(spec, array.tasks[0]) if array else spec
    request = submission(first, index.home(base) / first.name, name, State(ticket="TICKET"))
    request = pack(request, name, dry_run=True)
    if not array:
        return scheduler.describe(request)
    if isinstance(scheduler, ArrayScheduler):
        return scheduler.describe_array(request, array)
    return f"# The first of {len(array.tasks)} tasks:\n{scheduler.describe(request)}"


def run_job(spec: JobSpec, base: Path, on_admission: Callable[[JobDirectory], None]) -> Status:
    """One allocation, here. Needs the main thread."""
    scheduler, allocation = _enclosing_allocation(spec)
    spec = _as_task(spec, allocation)
    job, _ = open_job(spec, base, stdin=_redirected_stdin())
    last_id = job.journal().state.scheduler_id or ""
    requeued = allocation is not None and shown_id(allocation.id) == shown_id(last_id)

    def admit(journal: Journal) -> bool:
        state = journal.state
        if state.exit_code is not None:
            log.info("%s", _already_ended(job, state))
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


def open_job(
    spec: JobSpec, base: Path, *, check_engine: bool = True, stdin: str | None = None
) -> tuple[JobDirectory, bool]:
    """The job's directory, and whether it had to be made."""
    path = index.home(base) / spec.name
    is_new = not JobDirectory.exists_at(path)
    if is_new:
        if not spec.array:
            _refuse_to_hide_an_array(path)
        _check_beforehand(spec, check_engine)
        job = JobDirectory.create(path, spec, stdin)
    else:
        job = JobDirectory(path)
        if _check_is_same_job(job, spec):
            _check_beforehand(spec, check_engine)
    index.remember(job.path)
    return job, is_new


def _refuse_to_hide_an_array(path: Path) -> None:
    """`cancel NAME` would reach only the job, and leave the tasks running."""
    if any(JobDirectory(task).spec.array for task in tasks_at(path)):
        raise InputError(
            f"An array named {path.name!r} exists in {path.parent}. Give this job another name, "
            f"or remove the array: ckptorch rm {as_argument(path)}"
        )


def _check_beforehand(spec: JobSpec, check_engine: bool) -> None:
    if spec.sweep:
        spec = sampled_spec(spec.name, spec.sweep, 0)
        choose_scheduler(spec)
    if spec.engine != "auto":
        registry.engine(spec.engine)
    if check_engine:
        _check_directories(spec)
    if spec.setup:
        return  # It may provide the command or the engine, and runs only in allocations.
    env = environment.prepare(spec)
    program.check_runnable(spec, env.variables)
    if check_engine:
        try:
            selection.choose(spec, env)
        except selection.NoEngineError as error:
            raise InputError(str(error)) from error


def _check_directories(spec: JobSpec) -> None:
    """Otherwise a mistyped path would show only at the first checkpoint, hours later."""
    places = {}
    if not spec.setup:  # With it, the engine is not tried on this host either.
        places["checkpoint.scratch"] = Path(spec.checkpoint.scratch)
    if spec.checkpoint.dir:  # It is made when it is needed.
        store = Path(spec.checkpoint.dir)
        places["checkpoint.dir"] = next(filter(os.path.lexists, (store, *store.parents)))
    for key, path in places.items():
        if not (os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)):
            raise InputError(
                f"{key}: {path} is no directory that you can write in. Correct the path, or "
                "submit with --unchecked if only the compute nodes have it."
            )


def _check_is_same_job(job: JobDirectory, spec: JobSpec) -> bool:
    """Refuse changes that the saved processes would not follow. True if nothing is saved yet."""
    state, old = job.journal().state, job.spec
    if not state.has_saved_work and not state.allocations:
        return True
    changes = {
        "command": old.command != spec.command and not spec.sweep,
        "sweep": _search(old) != _search(spec),
        "workers": old.workers != spec.workers,
        "workdir": os.path.isdir(old.workdir) and not os.path.samefile(old.workdir, spec.workdir),
    }
    if state.has_saved_work:
        changes |= {
            "env": old.env != spec.env,
            "engine": spec.engine not in ("auto", state.engine or old.engine),
            "checkpoint.dir": old.checkpoint.dir != spec.checkpoint.dir,
            "checkpoint.scratch": old.checkpoint.scratch != spec.checkpoint.scratch,
        }
    if changed := [key for key, differs in changes.items() if differs]:
        raise InputError(
            f"A job named {job.name!r} exists in {job.path.parent}, with another {changed[0]}. "
            f"Give this one another name, or remove that one: ckptorch rm {as_argument(job.path)}"
        )
    return not state.has_saved_work and state.exit_code is None


def _search(spec: JobSpec) -> object:
    """What the trials so far rest on. The rest of a sweep may change, such as `parallel`."""
    sweep = spec.sweep
    if not sweep:
        return None
    space = list(sweep.space.items())  # Its order decides which point a trial's number stands for.
    return sweep.job.command, space, sweep.metric, sweep.policy, sweep.seed, sweep.sampler


def _already_ended(job: JobDirectory, state: State) -> str:
    how = "completed" if state.exit_code == 0 else f"ended with status {state.exit_code}"
    name, go_on = as_argument(job.path), ""
    if state.exit_code and state.good():
        go_on = f"`ckptorch resume {name}` tries again from its last checkpoint. "
    return f"Job {job.name!r} has already {how}. {go_on}To start it anew, first: ckptorch rm {name}"


def _redirected_stdin() -> str | None:
    """The file in `ckptorch run -- program < file`. A pipe or terminal cannot be saved."""
    try:
        path = os.readlink("/proc/self/fd/0")
        return path if stat.S_ISREG(os.stat(path).st_mode) else None
    except OSError:
        return None
