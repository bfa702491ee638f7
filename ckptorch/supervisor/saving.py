"""Makes checkpoints that can be relied on: retried, checked, recorded and pruned."""

import time
from collections.abc import Callable
from contextlib import suppress

from ckptorch.errors import DamagedError, EngineError
from ckptorch.files.snapshot import RewrittenError
from ckptorch.record import events as e
from ckptorch.record.journal import NO_ROOM, Journal
from ckptorch.record.lease import Lease
from ckptorch.runtime.execution import Execution
from ckptorch.runtime.manifest import read_manifest
from ckptorch.spec.model import JobSpec
from ckptorch.store import Store
from ckptorch.supervisor import health, lifecycle

# A dump fails now and then because it meets a process that is just exiting. Such failures are
# quick, so they get more tries than `limits.retries` gives.
_QUICK_FAILURE_S = 2.0
_MOST_QUICK_TRIES = 8
_MOST_FAILURES_OF_AN_EXIT = 2


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        place = f" ({error.filename})" if error.filename else ""
        return f"The disk or quota is full{place}. Free some space, or set checkpoint.dir."
    return str(error)


def adopt_unrecorded(store: Store, journal: Journal) -> None:
    """Take in checkpoints that were committed, but whose line in the journal was lost."""
    chosen = journal.state.rewound_to
    choice = [] if chosen is None else [e.Rewound(chosen)]  # Which a new checkpoint would end.
    for number in store.numbers():
        if number not in journal.state.checkpoints:
            try:
                journal.record(read_manifest(store, number).saved, *choice)
            except DamagedError as error:
                damage = e.Condemned(number, str(error))
                journal.record(e.Saved(number, 0, 0, 0, 0), damage, *choice)


def record_setback(journal: Journal, spec: JobSpec, setback: e.Setback) -> None:
    journal.record(setback)
    if condemned := lifecycle.after_setback(journal.state, spec, setback):
        journal.record(condemned)


class Saver:
    def __init__(
        self,
        spec: JobSpec,
        journal: Journal,
        lease: Lease,
        execution: Execution,
        is_spoiled: Callable[[], bool],
    ) -> None:
        self._is_spoiled = is_spoiled
        self.error = ""
        self.engine_failed = False
        self._spec = spec
        self._journal = journal
        self._lease = lease
        self._execution = execution
        self._unproven = execution.origin.saved.number if execution.origin else None

    def save(
        self,
        *,
        is_last: Callable[[], bool],
        deadline: float | None = None,
        on_durable: Callable[[int], None] = lambda _: None,
    ) -> int | None:
        """The new checkpoint's number; or None, with `error` set, and the job running if it can.

        If `is_last` says so once the job is captured, it is left frozen.
        """
        tries = 0
        while True:
            began, tries, earlier_error = time.monotonic(), tries + 1, self.error
            try:
                return self._try(is_last, on_durable)
            except (EngineError, DamagedError, RewrittenError, OSError) as error:
                self.error, self.engine_failed = explain(error), isinstance(error, EngineError)
                hopeless = isinstance(error, OSError) and error.errno in NO_ROOM
            self._execution.thaw()
            if self._execution.poll() is not None:
                # The job's end looks like a failed dump, but does not explain many before it.
                if tries - 1 > _MOST_FAILURES_OF_AN_EXIT:
                    self._journal.record(e.Setback("save", earlier_error))
                return None
            now = time.monotonic()
            allowed = self._spec.limits.retries + 1
            if now - began < _QUICK_FAILURE_S:
                allowed = max(allowed, _MOST_QUICK_TRIES)
            hopeless = hopeless or self._is_spoiled()
            if hopeless or tries >= allowed or (tries > 1 and deadline and now > deadline):
                self._journal.record(e.Setback("save", self.error))
                return None
            time.sleep(0.05 * tries)

    def prune(self) -> None:
        if numbers := lifecycle.expired(self._journal.state, self._spec.checkpoint.keep):
            # In this order, a crash in between only makes them reappear until the next time.
            self._journal.record(e.Removed(numbers))
            with suppress(OSError):
                self._execution.store.remove(numbers)

    def _check(self) -> None:
        self._lease.check()
        if self._is_spoiled():
            raise EngineError("the scheduler began to end the job while it was being saved")

    def _try(self, is_last: Callable[[], bool], on_durable: Callable[[int], None]) -> int:
        number = max([self._journal.state.last_number, *self._execution.store.numbers()]) + 1
        saved = self._execution.save(number, stay_frozen=is_last, before_commit=self._check)
        self._journal.record(saved, *lifecycle.left_behind(self._journal.state, self._spec))
        if self._unproven:
            self._journal.record(e.Proven(self._unproven, "restore"))
            self._unproven = None
        on_durable(number)
        # What it shares with older checkpoints may have rotted on disk. While the job lives, saving
        # again stores those chunks anew, which heals them all.
        try:
            self._execution.store.verify(number, skip_new=True)
        except DamagedError as error:
            self._journal.warn(f"{error} Saving again, which mends it.")
            raise
        for warning in health.drift(self._journal.state.history):
            self._journal.warn(warning)
        return number
