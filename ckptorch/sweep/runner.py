"""Makes one trial's job do what the sweep wants of it, and reads what it reports."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future

from ckptorch.control import actions
from ckptorch.control.status import ACTIVE, Status
from ckptorch.errors import OwnedError, SchedulerError
from ckptorch.record.journal import log
from ckptorch.sweep.board import Board, Closed, Measured, Trial
from ckptorch.sweep.trial_jobs import TrialJobs, resting_checkpoint

_RETRY_AFTER_S = 10.0


class Runner:
    """Holds nothing that the journals do not: a new one takes over from any moment."""

    def __init__(self, trial: Trial, board: Board, jobs: TrialJobs, pool: Executor) -> None:
        if not jobs.exists(trial):
            jobs.create(trial)
        self.trial = trial
        self.path = jobs.path(trial)
        self._status: Status | None = None
        """None while it is out of date."""
        self.holds_a_slot = False
        self.unsaved_stops: list[str] = []
        """Why, for the latest that came in a row."""
        self._running_since: float | None = None
        self._board = board
        self._reader = jobs.reader(trial)
        self._pool = pool
        self._errand: Future[object] | None = None
        self._retired = False
        self._has_started = False
        self._fruitless_starts = 0
        self._not_before = 0.0

    @property
    def running_s(self) -> float:
        return time.monotonic() - self._running_since if self._running_since else 0.0

    def needs_a_look(self) -> bool:
        if self._errand and self._errand.done():
            errand, self._errand = self._errand, None
            self._take_result(errand)
        return not self._errand and not self.trial.is_parked

    def observe(self, status: Status) -> list[Measured | Closed]:
        """`status` must be older than this call, so that all output up to it is read."""
        self._status, trial = status, self.trial
        found = self._reader.read(to_the_end=status.exit_code is not None)
        new = [
            (s, value)
            for s, value in found.items()
            if trial.losses.get(s) != self._board.loss(value)
        ]
        changes: list[Measured | Closed] = [Measured(trial.id, tuple(new))] if new else []
        if new:
            self._fruitless_starts = 0
        # A trial that was cancelled with its sweep goes on with it.
        is_idle = status.state == "paused" or (
            status.state == "cancelled" and not self._has_started
        )
        trial.is_parked = is_idle
        if is_idle and status.allocations:
            trial.lost_work = not resting_checkpoint(self.path)
            stops = [*self.unsaved_stops, status.reason or ""]
            self.unsaved_stops = stops if trial.lost_work else []
        self.holds_a_slot = status.state in ACTIVE
        self._has_started |= self.holds_a_slot
        if status.state == "running":
            self._running_since = self._running_since or time.monotonic()
        if not is_idle and status.state not in ACTIVE:
            if status.state == "completed" and not self._retired:
                self._retire()
            else:
                changes.append(_closed(trial, status))
        return changes

    def steer(self, *, slot_is_free: bool, retries: int) -> bool:
        """Returns whether it has taken the slot."""
        trial, status = self.trial, self._status
        if not status or time.monotonic() < self._not_before:
            return False
        if trial.dismissal:
            self._retire()
        elif not trial.wants_to_run and not trial.is_parked:
            self._send(lambda: actions.stop(self.path, "park"))
        elif trial.wants_to_run and trial.is_parked and self._fruitless_starts > retries:
            reason = f"It stopped again and again. {status.reason}"
            self._board.record([Closed(trial.id, "failed", reason, None, status.restores)])
        elif trial.wants_to_run and trial.is_parked and slot_is_free:
            self._fruitless_starts += 1
            self._has_started = self.holds_a_slot = True
            self._send(lambda: actions.resume(self.path))
            return True
        return False

    def _retire(self) -> None:
        self._retired = True
        self._send(lambda: actions.retire(self.path, self.trial.dismissal or ""))

    def _send(self, errand: Callable[[], object]) -> None:
        """A pause may take minutes, during which other trials need watching."""
        self._status, self.trial.is_parked = None, False
        self._errand = self._pool.submit(errand)

    def _take_result(self, errand: Future[object]) -> None:
        try:
            errand.result()
        except (OwnedError, SchedulerError) as error:
            if isinstance(error, SchedulerError) and not error.transient:
                raise
            log.warning("%s: %s", self.trial.id, error)
            self._not_before = time.monotonic() + _RETRY_AFTER_S
            self._fruitless_starts = 0


def _closed(trial: Trial, status: Status) -> Closed:
    return Closed(trial.id, status.state, status.reason, status.exit_code, status.restores)
