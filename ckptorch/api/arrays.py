"""Arrays: many ordinary jobs named NAME.TASK, handed to the scheduler in one request."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptorch.api.job import Job
from ckptorch.api.launch import open_job
from ckptorch.control import queueing
from ckptorch.control.actions import discard
from ckptorch.control.queueing import choose_scheduler, task_spec
from ckptorch.control.status import statuses
from ckptorch.errors import InputError, OwnedError
from ckptorch.record import events as e
from ckptorch.record import index
from ckptorch.record.index import as_argument
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.lease import Lease
from ckptorch.sdk import registry
from ckptorch.sdk.scheduler import ALIVE, ArrayScheduler
from ckptorch.spec.model import Array, JobSpec
from ckptorch.supervisor.allocation import submission_for
from ckptorch.transfer.packing import pack


def submit_array(spec: JobSpec, base: Path, *, check_engine: bool = True) -> list[Job]:
    """Every task, in order. Those that have ended, or are queued or running, are left alone."""
    if not spec.array:
        raise InputError(f"{spec.name!r} is not an array. Give it the key `array`.")
    if JobDirectory.exists_at(namesake := index.home(base) / spec.name):
        # `cancel NAME` would reach only that job, and leave the tasks running.
        raise InputError(
            f"A job named {spec.name!r} exists in {namesake.parent}. Give the array another name, "
            f"or remove that job: ckptorch rm {as_argument(namesake)}"
        )
    scheduler = choose_scheduler(spec)
    jobs: list[JobDirectory] = []
    made: list[JobDirectory] = []
    specs = [task_spec(spec, task) for task in spec.array.tasks]
    try:
        for each in specs:
            job, is_new = open_job(each, base, check_engine=check_engine and not made)
            jobs.append(job)
            if is_new:
                made.append(job)
        idle = {job.path for job in _idle(jobs)}
        if not idle:
            raise InputError(
                f"Every task of {spec.name!r} has ended or is in the queue already. To start the "
                "array anew, first cancel and `ckptorch rm` it."
            )
        pairs = zip(jobs, specs, strict=True)
        _enqueue([(job, each) for job, each in pairs if job.path in idle], scheduler)
    except BaseException:
        for job in made:
            if not job.journal().state.ticket:
                discard(job)
        raise
    return [Job(job.path) for job in jobs]


def resume_tasks(tasks: Sequence[Job]) -> list[Job]:
    """Queue again those that are unfinished and idle, which are returned; `%` still holds."""
    idle = _idle([JobDirectory(task.directory) for task in tasks])
    # Tasks can share a request only if they ask for the same.
    groups: dict[tuple[Path, str], list[tuple[JobDirectory, JobSpec]]] = defaultdict(list)
    for job in idle:
        spec = job.spec
        wishes = (spec.scheduler, spec.walltime_s, spec.resources, spec.options, spec.workdir)
        groups[job.path.with_suffix("") if spec.array else job.path, repr(wishes)].append(
            (job, spec)
        )
    for group in groups.values():
        _enqueue(group, choose_scheduler(group[0][1]))
    return [Job(job.path) for job in idle]


def _idle(jobs: Sequence[JobDirectory]) -> list[JobDirectory]:
    found = zip(jobs, statuses([(job, job.journal()) for job in jobs]), strict=True)
    return [job for job, status in found if status.exit_code is None and status.state not in ALIVE]


def _enqueue(tasks: Sequence[tuple[JobDirectory, JobSpec]], name: str) -> None:
    scheduler, own = registry.scheduler(name), tasks[0][1].array
    if not (own and isinstance(scheduler, ArrayScheduler)):
        _enqueue_one_by_one(tasks, name)
        return
    numbered = {spec.array.tasks[0]: (job, spec) for job, spec in tasks if spec.array}
    array, ticket = Array(tuple(sorted(numbered)), own.parallel), queueing.new_ticket()
    requests = []
    try:
        # One lease at a time: each has a thread, and an array may have many thousands of tasks.
        for job, spec in map(numbered.__getitem__, array.tasks):
            with queueing.control(job):
                journal = job.journal()
                job.update(spec)
                queueing.issue_ticket(job, journal, name, ticket)
                requests.append(pack(submission_for(job, journal.state), name))
        ids = scheduler.submit_array(requests, array)
    except BaseException as error:
        for request in requests:
            with suppress(OwnedError), Lease(request.directory, "control"):
                queueing.void_ticket(JobDirectory(request.directory).journal(), error)
        raise
    for request, scheduler_id in zip(requests, ids, strict=True):
        # A task that has started already records its id itself.
        with suppress(OwnedError), Lease(request.directory, "control"):
            journal = JobDirectory(request.directory).journal()
            if (journal.state.ticket, journal.state.scheduler_id) == (ticket, None):
                journal.record(e.Queued(scheduler_id))


def _enqueue_one_by_one(tasks: Sequence[tuple[JobDirectory, JobSpec]], scheduler: str) -> None:
    for job, spec in tasks:
        with queueing.control(job):
            journal = job.journal()
            job.update(spec)
            queueing.enqueue(job, journal, scheduler)
            if spec.array and spec.array.parallel and spec.array.parallel < len(tasks):
                journal.warn(
                    f"{scheduler} has no arrays, so %{spec.array.parallel} does not limit how "
                    "many tasks run at once."
                )
