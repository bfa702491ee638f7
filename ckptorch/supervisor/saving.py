"""Makes checkpoints that can be relied on: retried, checked, recorded and pruned."""

import time
from collections.abc import Callable
from contextlib import suppress

from ckptorch.errors import CkptorchError, DamagedError, EngineError, UnsavableError
from ckptorch.files.snapshot import RewrittenError
from ckptorch.record import events as e
from ckptorch.record.journal import NO_ROOM, Journal
from ckptorch.runtime.checkpoint import Checkpointer
from ckptorch.runtime.manifest import read_manifest
from ckptorch.runtime.processes import JobProcesses
from ckptorch.spec.model import JobSpec
from ckptorch.store import Store
from ckptorch.supervisor import health, retry
from ckptorch.supervisor.outage import explain

# A dump fails now and then because it meets a process that is just exiting. Such failures are
# quick, so they get more tries than `limits.retries` gives.
_QUICK_FAILURE_S = 2.0
_MOST_QUICK_TRIES = 8
_MOST_FAILURES_OF_AN_EXIT = 2
_STORAGE_NAP_S = 0.5
# Reading a large job's old chunks after every save would cost more than the saves do.
_ALWAYS_VERIFIED_BYTES = 256 << 20
_VERIFIED_BYTES_PER_S = 2e6


def adopt_unrecorded(store: Store, journal: Journal) -> None:
    """Take in checkpoints that were committed, but whose line in the journal was lost."""
    chosen = journal.state.rewound_to
    choice = [] if chosen is None else [e.Rewound(chosen)]  # Or a `Saved` would cancel it.
    for number in store.numbers():
        if number not in journal.state.checkpoints:
            try:
                journal.record(read_manifest(store, number).saved, *choice)
            except DamagedError as error:
                damage = e.Setback("damage", str(error), number), e.Condemned(number, str(error))
                journal.record(e.Saved(number, 0, 0, 0, 0), *damage, *choice)


def record_setback(journal: Journal, spec: JobSpec, setback: e.Setback) -> None:
    journal.record(setback)
    if condemned := retry.checkpoint_to_give_up(journal.state, spec, setback):
        journal.record(condemned)


def warn_of_risk(journal: Journal, headline: str, reason: str | None) -> None:
    journal.warn(f"{headline}, so this job may not survive its time limit: {reason}")


def allowed_tries(spec: JobSpec, *, took_s: float) -> int:
    """For a save whose last try took this long to fail."""
    return max(spec.limits.retries + 1, _MOST_QUICK_TRIES if took_s < _QUICK_FAILURE_S else 0)


class SaveCalledOffError(CkptorchError):
    """The checkpoint must not be committed, and another try would be no better."""


_SAVE_ERRORS = (EngineError, DamagedError, RewrittenError, SaveCalledOffError, OSError)


class Saver:
    def __init__(
        self,
        spec: JobSpec,
        journal: Journal,
        processes: JobProcesses,
        checkpointer: Checkpointer,
        restored: int | None = None,
    ) -> None:
        self.error = ""
        self.engine_failed = self.storage_failed = self.is_hopeless = False
        self._spec = spec
        self._journal = journal
        self._processes = processes
        self._checkpointer = checkpointer
        self._store = checkpointer.store
        self._unproven = restored
        self._verified_at = time.monotonic()

    def save(
        self,
        *,
        is_last: Callable[[], bool],
        deadline: float | None = None,
        waits_for_storage: Callable[[], bool] = lambda: False,
        before_commit: Callable[[], None] = lambda: None,
        on_durable: Callable[[int], None] = lambda _: None,
        may_retry: bool = True,
    ) -> int | None:
        """The new checkpoint's number; or None, with `error` set, and the job running if it can.

        If `is_last` says so once the job is captured, it is left frozen. While
        `waits_for_storage` says so, there is no limit on the tries that an `OSError` ends.
        """
        tries, is_refused = 0, False
        while True:
            began, tries = time.monotonic(), tries + 1
            earlier_error, was_refused = self.error, is_refused
            try:
                if tries > 1:
                    before_commit()
                return self._try(is_last, before_commit, on_durable)
            except _SAVE_ERRORS as error:
                self.error, self.engine_failed = explain(error), isinstance(error, EngineError)
                self.storage_failed = isinstance(error, OSError)
                is_full = isinstance(error, OSError) and error.errno in NO_ROOM
                self.is_hopeless = is_full or isinstance(error, SaveCalledOffError)
                self.is_hopeless |= bool(self._processes.hang)
                is_refused = isinstance(error, UnsavableError)
            self._processes.thaw()
            if self._processes.poll() is not None:
                # A job that ends makes a dump or two fail. More failures had another cause.
                if tries - 1 > _MOST_FAILURES_OF_AN_EXIT:
                    self._journal.record(e.Setback("save", earlier_error, is_refused=was_refused))
                return None
            if self.storage_failed and waits_for_storage():
                time.sleep(_STORAGE_NAP_S)
                continue
            now = time.monotonic()
            allowed = allowed_tries(self._spec, took_s=now - began) if may_retry else 1
            if self.is_hopeless or tries >= allowed or (tries > 1 and deadline and now > deadline):
                self._journal.record(e.Setback("save", self.error, is_refused=is_refused))
                return None
            time.sleep(0.05 * tries)

    def prune(self) -> None:
        self.remove(retry.expired(self._journal.state, self._spec.checkpoint.keep))

    def remove(self, numbers: tuple[int, ...]) -> None:
        if numbers:
            # In this order, a failure in between only makes them reappear until the next time.
            with suppress(OSError):
                self._journal.record(e.Removed(numbers))
                self._store.remove(numbers)

    def _try(
        self,
        is_last: Callable[[], bool],
        before_commit: Callable[[], None],
        on_durable: Callable[[int], None],
    ) -> int:
        number = max([self._journal.state.last_number, *self._store.numbers()]) + 1
        saved = self._checkpointer.save(number, stay_frozen=is_last, before_commit=before_commit)
        self._journal.record(saved, *retry.superseded(self._journal.state, self._spec))
        if self._unproven:
            self._journal.record(e.Proven(self._unproven, "restore"))
            self._unproven = None
        on_durable(number)
        self._verify_reused(saved)
        for warning in health.growth_warnings(self._journal.state.history):
            self._journal.warn(warning)
        return number

    def _verify_reused(self, saved: e.Saved) -> None:
        """The chunks that it shares with older checkpoints may have been damaged on disk. While the
        job lives, saving again stores them anew, which repairs all those checkpoints."""
        allowed = (time.monotonic() - self._verified_at) * _VERIFIED_BYTES_PER_S
        reused = saved.logical_bytes - saved.new_bytes
        if reused > max(allowed, _ALWAYS_VERIFIED_BYTES) and not self._processes.frozen:
            return
        try:
            self._store.verify(saved.number, skip_new=True)
        except DamagedError as error:
            self._journal.warn(f"{error} Saving again, which mends it.")
            raise
        self._verified_at = time.monotonic()
