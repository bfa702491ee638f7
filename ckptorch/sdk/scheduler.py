"""What the core asks of a scheduler. Backends register under `ckptorch.schedulers`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from ckptorch.spec.model import Array, JobSpec


@dataclass(frozen=True)
class Held:
    """In the queue, but not to run until a person acts."""

    reason: str


QueueState = Literal["queued", "running", "cancelled", "out_of_memory"] | Held
ALIVE = ("queued", "running")
Ending = Literal["evicted", "expired", "cancelled"]

MARK = "#"
"""In a scheduler's id, starts whatever tells the job from a later one that gets the same number."""


def shown_id(scheduler_id: str) -> str:
    """The id as people and the scheduler's own commands know it."""
    return scheduler_id.partition(MARK)[0]


@dataclass(frozen=True)
class Submission:
    """A request for allocations, one after another, until the job stops asking."""

    spec: JobSpec
    directory: Path
    """The job's directory."""
    ticket: str
    """Unique to this request. An allocation whose ticket is not the job's newest runs nothing."""
    command: tuple[str, ...]
    """Runs one allocation. Exits 75 once it has asked for another. Otherwise it exits 0, or as
    an `ExitReporter` says."""
    log: Path
    """Where the output of `command` is appended."""
    avoid_hosts: tuple[str, ...] = ()
    """Nodes that could not restore this job."""
    shortest_useful_s: float | None = None
    """The shortest allocation worth its restore and checkpoint, once that is measured."""
    fit_hosts: tuple[str, ...] = ()
    """Nodes on which the job has been saved, and which are not to be avoided."""
    outlasts_nodes: bool = False
    """The job recovers from a lost node by itself, so its allocation is to go on without that."""


@dataclass(frozen=True)
class Outlook:
    """What the scheduler says about the current allocation."""

    remaining_s: float | None = None
    """Time until the allocation ends; None if it has no limit or the scheduler did not answer."""
    ending: Ending | None = None
    """Set once the scheduler has begun to signal the job's processes to end."""
    next_poll_s: float = 60.0
    notice: bool = False
    """The job has been chosen for eviction, but its processes have not been signalled yet."""
    signals_job: bool = False
    """The `ending` reaches the job's own processes, and not only their supervisor."""
    unknown: bool = False
    """The scheduler did not answer. A TERM then counts as an eviction that reached the job too."""


@dataclass(frozen=True)
class Finding:
    """One line of `ckptorch doctor`."""

    ok: bool
    message: str
    advice: str | None = None


class Allocation(Protocol):
    """The allocation that this process runs in."""

    @property
    def id(self) -> str:
        """The scheduler's id of the job, as `Scheduler.query` takes it."""

    @property
    def jitter_s(self) -> float:
        """How much earlier than announced the end may come, plus the time a requeue takes."""

    def outlook(self) -> Outlook:
        """Ask the scheduler. Never raises. Called off the main thread, and after any signal."""

    def requeue(self, submission: Submission) -> str:
        """Arrange the next allocation, and return the scheduler's id for it.

        Called once the job is saved and its processes are gone, also after an eviction. Raises
        `SchedulerError` if there will be no next allocation.
        """


@runtime_checkable
class Placement(Protocol):
    """What an `Allocation` may also know."""

    @property
    def node(self) -> str | None:
        """The scheduler's name for this host, as `Submission.avoid_hosts` is to give it."""

    @property
    def task(self) -> int | None:
        """Its number in an array of the scheduler's."""


@runtime_checkable
class Spread(Protocol):
    """An `Allocation` that may have several nodes. Its scheduler says so with `spans_nodes`."""

    def nodes(self) -> list[str]:
        """This one first. Raises `SchedulerError`."""

    def step(self, node: str) -> list[str]:
        """A program that runs the rest of its arguments on `node`, with its standard streams."""


class Scheduler(Protocol):
    """Built with no arguments."""

    @property
    def priority(self) -> int:
        """`scheduler: auto` takes the available scheduler with the highest."""

    def unavailable(self) -> str | None:
        """Why this scheduler is not here, or None if it is. Quick, and asks no daemon."""

    def diagnose(self) -> list[Finding]:
        """Really ask the scheduler, for `ckptorch doctor`."""

    def describe(self, submission: Submission) -> str:
        """What `submit` would hand over, for `--dry-run`."""

    def submit(self, submission: Submission) -> str:
        """Queue the job and return its id. Raises `InputError` if it is refused."""

    def query(self, ids: Collection[str]) -> Mapping[str, QueueState]:
        """The state of those jobs that are alive or known to have been killed, in one request."""

    def cancel(self, scheduler_id: str) -> None:
        """Take the job out of the queue. One that is already gone is no error."""

    def enclosing_allocation(self, spec: JobSpec) -> Allocation | None:
        """The allocation that this process runs in, be it ckptorch's or the user's own."""


@runtime_checkable
class ArrayScheduler(Protocol):
    """What a `Scheduler` may also do. Without it, an array's tasks are submitted one by one.

    The tasks share one ticket, and differ only in the `.TASK` that ends their name and directory.
    """

    def describe_array(self, first: Submission, array: Array) -> str:
        """What `submit_array` would hand over, for `--dry-run`."""

    def submit_array(self, tasks: Sequence[Submission], array: Array) -> list[str]:
        """Queue all the tasks or none, and return an id for each."""


@runtime_checkable
class ExitReporter(Protocol):
    """A `Scheduler` whose accounts, mail or dependencies go by a job's exit status."""

    def report_exit(self, status: int) -> int:
        """What `Submission.command` is to exit with, if it has asked for no other allocation.

        `status` is the command's own once that has ended, and is 0 only for a completed job.
        """


@runtime_checkable
class MemoryReporter(Protocol):
    """A `Scheduler` that notes in `Submission.log` when it kills a job for lack of memory."""

    def reports_memory_kill(self, log: str) -> bool:
        """`log` is the end of an allocation's log. The scheduler may have forgotten the job."""
