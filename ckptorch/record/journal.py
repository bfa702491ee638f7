"""The append-only record of a job, and the state that follows from it."""

import errno
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from ckptorch.base.durable import RecordLog, write_atomically
from ckptorch.record import events
from ckptorch.record.digest import Digest, read_digest, write_digest
from ckptorch.record.narration import narrate
from ckptorch.record.state import State

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_RESERVE_BYTES = 64 << 10
_MOST_UNDIGESTED_BYTES = 1 << 10

log = logging.getLogger("ckptorch")


class Journal:
    """Anybody may read it. Only the holder of the job's lease may record."""

    def __init__(self, directory: Path) -> None:
        self.state = State()
        self.unsaved_since: float | None = None
        """For people only: when a running job last started, was restored or was saved."""
        self._digested = 0
        self._log: RecordLog[events.Event] = RecordLog(
            directory / "journal.log", events.Event, events.FORMAT
        )
        self._reserve = directory / "reserve"
        self._turn = threading.RLock()

    @classmethod
    def at_a_glance(cls, directory: Path) -> "Journal":
        """Caught up from its digest. For showing a job, not for deciding about it."""
        journal = cls(directory)
        if digest := read_digest(journal._log.path):
            journal.state, journal.unsaved_since = digest.state, digest.unsaved_since
            journal._digested = journal._log.offset = digest.offset
        journal.catch_up()
        journal._digest()
        return journal

    def catch_up(self) -> list[events.Event]:
        """Bring `state` up to date, and return the events that did so."""
        with self._turn:
            new = self._log.read_new()
            for event in new:
                self.state.apply(event)
                if isinstance(event, events.Started | events.Restored | events.Saved):
                    self.unsaved_since = event.at
                elif isinstance(event, events.Began | events.Restoring):
                    self.unsaved_since = None
            return new

    def record(self, *new: events.Event) -> None:
        with self._turn:
            try:
                self._log.append(*new)
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                self._reserve.unlink(missing_ok=True)
                self._log.append(*new)
            self.catch_up()
            self._digest()
        for line in filter(None, map(narrate, new)):
            log.info("%s", line)

    def warn(self, message: str) -> None:
        """Record a warning, unless it was given lately."""
        if message not in self.state.warnings:
            self.record(events.Notice(message))

    def reserve_room(self) -> None:
        """Set space aside, so that a full disk can still be recorded as the reason for a stop."""
        if not self._reserve.exists():
            with suppress(OSError):
                write_atomically(self._reserve, os.urandom(_RESERVE_BYTES))

    def _digest(self) -> None:
        if self._log.offset - self._digested > _MOST_UNDIGESTED_BYTES:
            self._digested = self._log.offset
            write_digest(self._log.path, Digest(self._digested, self.state, self.unsaved_since))
