"""What the supervisor's loop carries: a single job, a group of workers, or a sweep."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.sdk.scheduler import Allocation
from ckptorch.supervisor.outage import Outage
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.save_timing import SaveCost
from ckptorch.supervisor.stop_watcher import StopWatcher


@dataclass(frozen=True)
class Context:
    """The job that a supervisor owns, and the allocation that it has for it."""

    job: JobDirectory
    journal: Journal
    lease: Lease
    watcher: StopWatcher
    allocation: Allocation | None
    outage: Outage


@dataclass(frozen=True)
class Exited:
    """The command ended. The retry policy decides whether that was a crash."""

    status: int


@dataclass(frozen=True)
class Stopped:
    """The workload no longer runs. If there is no reason to `stop`, it is launched again."""

    stop: Stop | None
    number: int | None = None
    """The checkpoint that it stopped in, if its last save succeeded."""
    error: str | None = None
    may_pass: bool = False


Outcome = Exited | Stopped | e.Setback | e.Ended
"""How one launch ends. After a `Setback` there may be another; `Ended` ends the allocation."""


@dataclass(frozen=True)
class SaveResult:
    number: int | None
    error: str | None = None
    outcome: Outcome | None = None
    """Set unless the workload is still running after the save."""
    may_pass: bool = False
    """The error was one of the storage, and says nothing about the job."""


class Workload(ABC):
    """The loop calls `launch`, then `poll` and `save` until there is an outcome, then `close`."""

    tick_s = 0.1
    """How long the loop waits between two polls."""
    stop_delay_s = 0.0
    """How long stopping takes, apart from the save."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.job, self.spec = context.job, context.job.spec
        self.journal, self.state = context.journal, context.journal.state
        self.watcher = context.watcher

    @abstractmethod
    def launch(self, checkpoint: int | None) -> Outcome | None:
        """Restore the checkpoint or, without one, start from the beginning. None if it runs."""

    @abstractmethod
    def poll(self) -> Outcome | None:
        """None while it runs."""

    @abstractmethod
    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        """Make a checkpoint, and stop in it if `stop` gives a reason by then."""

    @abstractmethod
    def close(self) -> None:
        """End whatever `launch` began, even if that failed halfway."""

    def shut_down(self) -> None:  # noqa: B027
        """End what lasts from one launch to the next. Called once, after the last `close`."""

    def measure(self) -> SaveCost | None:
        """Called every few seconds. None for a workload that has nothing to save."""
        return None

    def wants_save(self, *, is_due: bool, is_requested: bool) -> bool:
        return is_requested

    def switch_engine(self, reason: str) -> bool:
        """Called when no restore works. True if it is to start again under another engine."""
        return False
