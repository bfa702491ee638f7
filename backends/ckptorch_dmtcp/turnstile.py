"""Keeps checkpoints apart from forks, execs and exits. turnstile.c is the job's side."""

import os
import time
from pathlib import Path

from ckptorch.sdk import Stage

_SWEEP_EVERY_S = 1.0


class Turnstile:
    def __init__(self, stage: Stage) -> None:
        self._directory = stage.workspace / "turnstile"
        self._closed = self._directory / "closed"
        self._proc = stage.container.root / "proc"
        self._swept = time.monotonic()
        self._directory.mkdir()

    def close(self) -> None:
        self._closed.touch()

    def open(self) -> None:
        self._closed.unlink(missing_ok=True)

    def is_clear(self) -> bool:
        """Whether no process is on its way through. Removes the marks of those that have ended."""
        clear = True
        for name in set(os.listdir(self._directory)) - {self._closed.name}:
            if _has_ended(self._proc / name.partition(".")[0]):
                (self._directory / name).unlink(missing_ok=True)
            else:
                clear = False
        return clear

    def sweep_now_and_then(self) -> None:
        if time.monotonic() - self._swept > _SWEEP_EVERY_S:
            self.is_clear()
            self._swept = time.monotonic()


def _has_ended(process: Path) -> bool:
    try:
        status = (process / "status").read_bytes()
    except OSError:
        return True
    return b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status
