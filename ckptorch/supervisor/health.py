"""Signs that a job is not well although nothing has failed."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import psutil

from ckptorch.record.events import Saved

_TREND = 6
_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_HALTED_FOR_S = 10.0


def drift(history: list[Saved]) -> list[str]:
    """Warnings about growth at every one of the last few saves."""
    recent = history[1:][-_TREND:]
    if len(recent) < _TREND:
        return []
    warnings = []
    sizes = [saved.memory_bytes for saved in recent]
    if all(a < b for a, b in pairwise(sizes)) and sizes[-1] > 1.5 * sizes[0] + (64 << 20):
        warnings.append(
            "The job's memory, and with it the image, grows from each checkpoint to the next. "
            "Check that resources.memory will last."
        )
    if all(a.processes < b.processes for a, b in pairwise(recent)):
        warnings.append("The job has more processes at each checkpoint. It may be leaking them.")
    return warnings


class Revival:
    """Watches a restored job until it shows signs of life. To sleep is such a sign."""

    def __init__(self, processes: Callable[[], list[psutil.Process]]) -> None:
        self._processes = processes
        self._since = time.monotonic()
        self._alive = False

    def trouble(self) -> str | None:
        if self._alive:
            return None
        states = []
        for process in self._processes()[1:]:  # The first is the launcher, which always sleeps.
            with suppress(psutil.Error):
                states.append(process.status())
        self._alive = any(state not in _HALTED for state in states)
        if self._alive or time.monotonic() - self._since < _HALTED_FOR_S:
            return None
        return "its processes did not run after the restore"
