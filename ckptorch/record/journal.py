"""The append-only record of a job, and the state that follows from it."""

import errno
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from ckptorch.durable import write_atomically
from ckptorch.record import events
from ckptorch.record.narration import narrate
from ckptorch.record.state import State
from ckptorch.recordlog import RecordLog

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_RESERVE_BYTES = 64 << 10

log = logging.getLogger("ckptorch")


class Journal:
    """Anybody may read it. Only the holder of the job's lease may record."""

    def __init__(self, directory: Path) -> None:
        self.state = State()
        self._log: RecordLog[events.Event] = RecordLog(
            directory / "journal.log", events.Event, events.FORMAT
        )
        self._reserve = directory / "reserve"
        self._turn = threading.RLock()

    def catch_up(self) -> list[events.Event]:
        """Bring `state` up to date, and return the events that did so."""
        with self._turn:
            new = self._log.read_new()
            for event in new:
                self.state.apply(event)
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
