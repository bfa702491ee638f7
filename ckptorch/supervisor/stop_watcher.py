"""Watches for reasons to stop: signals, requests, and what the scheduler says."""

import queue
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ckptorch.record.messages import NEW_REQUEST, Kind, Request, Requests
from ckptorch.sdk.scheduler import Allocation, Ending
from ckptorch.supervisor.retry import Stop

WARNING = signal.SIGUSR1
_SIGNAL_LAG_S, _LONGEST_SIGNAL_LAG_S = 0.2, 5.0
# Requests lie on a file server that thousands of jobs share. A job that has only just begun looks
# for them more often.
_LONGEST_BETWEEN_LISTINGS_S = 3.0
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopWatcher:
    """Times are on the monotonic clock."""

    def __init__(
        self, allocation: Allocation | None, requests: Requests, walltime_s: float | None
    ) -> None:
        self.began = time.monotonic()
        self._allocation = allocation
        self._requests = requests
        self._own_deadline = walltime_s and self.began + walltime_s
        self._announced_deadline: float | None = None
        self.ending: Ending | None = None
        self.given_notice = False
        self._signals_job = False
        self._scheduler_is_silent = False
        self._signals: set[int] = set()
        self._explained: set[int] = set()
        self._pending: list[Request] = []
        self._next_listing = self.began
        # Unlike a lock or an event, this may be used from a signal handler.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def deadline(self) -> float | None:
        return min(filter(None, (self._own_deadline, self._announced_deadline)), default=None)

    def is_past_deadline(self, margin_s: float = 0.0) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline - margin_s

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Handlers only take note, so no signal cuts a save short, however often it comes."""
        previous: dict[int, Any] = {
            number: signal.signal(number, self._note)
            for number in (WARNING, *_INTERRUPTS)
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
        }
        previous[NEW_REQUEST] = signal.signal(NEW_REQUEST, self._note_request)
        with suppress(OSError):  # NFS would remember for up to a minute that it was missing.
            self._requests.make_directory()
        done = threading.Event()
        if self._allocation:
            threading.Thread(target=self._poll, args=(done, self.ask()), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def nap(self, seconds: float) -> None:
        try:
            self._wakeups.get(timeout=max(seconds, 0))
        except queue.Empty:
            return

    def wake(self) -> None:
        """End the present nap, or else the next. Any thread may."""
        self._wakeups.put(None)

    def ask(self) -> float:
        """Ask the scheduler now. Returns how long to wait before asking again."""
        if not self._allocation:
            return 0.0
        asked = time.monotonic()  # So a slow answer makes the deadline early, and never late.
        outlook = self._allocation.outlook()
        if outlook.remaining_s is not None:
            self._announced_deadline = asked + outlook.remaining_s
        self._signals_job |= outlook.signals_job
        self._scheduler_is_silent = outlook.unknown
        self.given_notice |= outlook.notice
        self.ending = self.ending or outlook.ending
        return outlook.next_poll_s

    def stop(self) -> Stop | None:
        """The most pressing reason to stop, if there is one. `SavePlanner` adds the deadline."""
        if (signals := set(self._signals)) != self._explained:
            self.ask()  # A scheduler sends the same signals for different reasons.
            self._explained = signals
        with suppress(OSError):  # Signals and the deadline count even while the storage fails.
            self._list_requests()
        kinds = {request.kind for request in self._pending}
        if "cancel" in kinds:
            return "cancel"
        if kinds & {"pause", "park"}:
            return "park" if "park" in kinds else "pause"
        if self.ending:
            return "descheduled" if self.ending == "cancelled" else "evicted"
        if signals - {WARNING}:
            return "evicted" if self.given_notice or self._has_unexplained_term() else "interrupted"
        # Notice of an eviction signals nobody, so it is handled like an earlier deadline.
        return "deadline" if signals or self.given_notice else None

    def pending(self, kind: Kind) -> list[Request]:
        """One that was made on another host may take a few seconds to show."""
        self._list_requests()
        return [request for request in self._pending if request.kind == kind]

    def must_stop(self) -> bool:
        """A pause need not happen: it is refused if the job cannot be saved."""
        return self.stop() not in (None, "pause")

    def stop_that_explains_an_exit(self) -> Stop | None:
        """Schedulers signal a job's processes before its supervisor, so ask again after an exit."""
        self.nap(_SIGNAL_LAG_S)
        self.ask()
        if self._scheduler_is_silent and not self._signals:
            self.nap(_LONGEST_SIGNAL_LAG_S)  # The signal is then the only evidence.
        return self.stop()

    @property
    def got_term(self) -> bool:
        return signal.SIGTERM in self._signals

    def job_was_signalled(self) -> bool:
        """If so, an image of the job would hold processes that are dead or have begun to exit."""
        self.stop()
        return self._signals_job or self._has_unexplained_term()

    def _has_unexplained_term(self) -> bool:
        return self.got_term and self._scheduler_is_silent

    def _list_requests(self) -> None:
        now = time.monotonic()
        if self._pending or now >= self._next_listing:  # A known one may have been withdrawn.
            self._next_listing = now + min((now - self.began) / 20, _LONGEST_BETWEEN_LISTINGS_S)
            self._pending = self._requests.pending()

    def _note_request(self, _number: int, _frame: object) -> None:
        self._next_listing = self.began
        self._wakeups.put(None)

    def _note(self, number: int, _frame: object) -> None:
        self._signals.add(number)
        self._wakeups.put(None)

    def _poll(self, done: threading.Event, pause_s: float) -> None:
        while not done.wait(pause_s):
            pause_s = self.ask()
