"""What `run` prints: the job's own output as it comes, and ckptorch's story on stderr."""

import logging
import os
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ckptorch.base.output import Follower
from ckptorch.cli.terminal import note, silence


class Narrator(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            note(f"ckptorch: {record.getMessage()}")
        except OSError:
            silence(sys.stderr)


class Echo:
    """A context manager. A reader that goes away, as `head` does, ends the echo but not the job."""

    def __init__(self) -> None:
        streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._sinks = {name: (each, _size_if_file(each)) for name, each in streams.items() if each}
        self._threads: list[threading.Thread] = []
        self._done = threading.Event()

    def __enter__(self) -> "Echo":
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()

    def start(self, directory: Path) -> None:
        """Only the first call counts."""
        while self._sinks:
            name, (stream, size) = self._sinks.popitem()
            path = directory / name
            # `run > out` empties the file at each allocation, and so does a scheduler's requeue.
            was_emptied = size is not None and path.exists() and size < path.stat().st_size
            follower = Follower(path, stream.buffer, from_end=not was_emptied)
            self._threads.append(threading.Thread(target=self._copy, args=(follower, stream)))
            self._threads[-1].daemon = True
            self._threads[-1].start()

    def _copy(self, follower: Follower, stream: TextIO) -> None:
        try:
            while not self._done.wait(0.1):
                follower.copy_new()
            follower.copy_new()
        except OSError as error:
            silence(stream)
            if not isinstance(error, BrokenPipeError):
                with suppress(OSError):
                    note(f"ckptorch: output is cut short: {error}. `ckptorch logs` has all of it.")


def _size_if_file(stream: TextIO) -> int | None:
    status = os.fstat(stream.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None
