"""The append-only record of a job, and the state that follows from it."""

import errno
import functools
import logging
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.base.durable import RecordLog
from ckptorch.errors import CkptorchError
from ckptorch.record import events
from ckptorch.record.events import narrate
from ckptorch.record.state import State

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_DIGEST_FORMAT = 1
_TAIL_BYTES = 256
_RESERVE_BYTES = 64 << 10
_MOST_UNDIGESTED_BYTES = 1 << 10

log = logging.getLogger("ckptorch")


class Journal:
    """Anybody may read it. Only the holder of the job's lease may record."""

    def __init__(self, directory: Path) -> None:
        self.state = State()
        self.unsaved_since: float | None = None
        """For people only: when a running job last started, was restored or was saved."""
        self.wait_out: Callable[[Callable[[], None]], None] = lambda write: write()
        """Runs each write. A supervisor replaces it, to try again while the storage fails."""
        self._digested = 0
        self._log: RecordLog[events.Event] = RecordLog(
            directory / "journal.log", events.Event, events.FORMAT
        )
        self._reserve = directory / "reserve"
        self._lock = threading.RLock()

    @classmethod
    def at_a_glance(cls, directory: Path) -> "Journal":
        """Caught up from its digest. For showing a job, not for deciding about it."""
        journal = cls(directory)
        if digest := _read_digest(journal._log.path):
            journal.state, journal.unsaved_since = digest.state, digest.unsaved_since
            journal._digested = journal._log.offset = digest.offset
        journal.catch_up()
        journal._digest()
        return journal

    def catch_up(self) -> list[events.Event]:
        """Bring `state` up to date, and return the events that did so."""
        with self._lock:
            new = self._log.read_new()
            for event in new:
                self.state.apply(event)
                if isinstance(event, events.Started | events.Restored | events.Saved):
                    self.unsaved_since = event.at
                elif isinstance(event, events.Began | events.Restoring):
                    self.unsaved_since = None
            return new

    def record(self, *new: events.Event) -> None:
        unwritten, has_tried = list(new), False

        def write() -> None:
            nonlocal unwritten, has_tried
            if has_tried:  # A write that failed may have arrived all the same.
                written = self.catch_up()
                unwritten = [event for event in unwritten if event not in written]
            has_tried = True
            self._log.append(*unwritten)
            self.catch_up()

        def write_with_reserve() -> None:
            try:
                write()
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                self._reserve.unlink(missing_ok=True)
                write()

        with self._lock:
            self.wait_out(write_with_reserve)
            self._digest()
        for line in filter(None, map(narrate, new)):
            log.info("%s", line)

    def warn(self, message: str) -> None:
        """Record a warning, unless it was given lately."""
        if message not in self.state.warnings:
            self.record(events.Notice(message))

    def reserve_room(self) -> None:
        """Set space aside, so that a full disk can still be recorded as the reason for a stop."""
        with suppress(OSError):
            if not self._reserve.exists():
                durable.write_atomically(self._reserve, os.urandom(_RESERVE_BYTES))

    def _digest(self) -> None:
        if self._log.offset - self._digested > _MOST_UNDIGESTED_BYTES:
            self._digested = self._log.offset
            _write_digest(self._log.path, Digest(self._digested, self.state, self.unsaved_since))


class Digest(Struct, frozen=True):
    """The state up to some point of the journal, so that `status` need not read the whole past.

    It is only a cache: no decision rests on it, and a missing, torn or stale one is ignored.
    """

    offset: int
    """How much of the journal it covers."""
    state: State
    unsaved_since: float | None


def _read_digest(journal: Path) -> Digest | None:
    with suppress(OSError, CkptorchError):
        checksum, _, body = journal.with_suffix(".digest").read_bytes().partition(b" ")
        digest = durable.decode(body, Digest, _DIGEST_FORMAT, journal)
        if checksum == _checksum(body, journal, digest.offset):
            return digest
    return None


def _write_digest(journal: Path, digest: Digest) -> None:
    """Any reader may write it. A race or a crash at worst leaves one that fails its checksum."""
    body = durable.encode(digest, _DIGEST_FORMAT)
    with suppress(OSError):
        checksum = _checksum(body, journal, digest.offset)
        # An administrator's look must not leave a file that the job's owner cannot replace.
        if journal.stat().st_uid == os.geteuid():
            with open(journal.with_suffix(".digest"), "wb", opener=durable.open_private) as file:
                file.write(b"%s %s" % (checksum, body))


def _checksum(body: bytes, journal: Path, offset: int) -> bytes:
    """Also covers the journal's last covered bytes, which tell if it was cut short or replaced."""
    with journal.open("rb", buffering=0) as file:
        file.seek(max(offset - _TAIL_BYTES, 0))
        tail = file.read(min(offset, _TAIL_BYTES))
    return b"%08x" % zlib.crc32(tail + body, _code_checksum())


@functools.cache
def _code_checksum() -> int:
    """Another release may derive another state from the same events."""
    sources = (Path(__file__).with_name(name) for name in ("events.py", "state.py", "journal.py"))
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))
