"""Receives what the library in native/tracker.c announces. The job waits for each answer."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ckptorch.sandbox import linux

_POLL_WITHOUT_INOTIFY_S = 0.005


class Announcement(NamedTuple):
    kind: Literal["content", "entry", "created", "rename"]
    """`content` follows a link at `path`, and `entry` does not. `rename` moves a directory."""
    path: str
    target: str = ""


def parse(message: bytes) -> Announcement:
    code, body = message[:1], message[1:]
    if code == b"R":
        length, _, paths = body.partition(b":")
        source, target = paths[: int(length)], paths[int(length) :]
        return Announcement("rename", os.fsdecode(source), os.fsdecode(target))
    if code == b"C":
        return Announcement("created", os.fsdecode(body))
    return Announcement("content" if code == b"W" else "entry", os.fsdecode(body))


class Mailbox:
    """Calls `handle` for each announcement, one at a time, on a thread of its own."""

    def __init__(self, directory: Path, handle: Callable[[Announcement], None]) -> None:
        self._directory = os.fsencode(directory)
        self._handle = handle
        self._turn = threading.Lock()
        self._failure: Exception | None = None
        self._closed, self._close = os.pipe()
        self._descriptors = [self._closed]
        with suppress(OSError):  # A user may have only so many inotify instances.
            self._descriptors.append(linux.watch_for_new_entries(str(directory)))
        self._thread = threading.Thread(target=self._serve, name="mailbox", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        with self._turn:
            for name in os.listdir(self._directory):
                slot = os.path.join(self._directory, name)
                self._handle(parse(os.readlink(slot)))
                os.unlink(slot)

    def check(self) -> None:
        """Raise what stopped the mailbox. The job is then blocked, and has changed nothing."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        os.close(self._close)
        self._thread.join()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _serve(self) -> None:
        timeout = None if len(self._descriptors) > 1 else _POLL_WITHOUT_INOTIFY_S
        try:
            while self._closed not in (
                ready := select.select(self._descriptors, [], [], timeout)[0]
            ):
                for descriptor in ready:
                    os.read(descriptor, 1 << 16)
                self.drain()
        except Exception as error:
            self._failure = error
