"""Keeps a job's pulse up to date, from a thread, since saves and restores block the supervisor."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ckptorch.record.pulse import Pulse, write_pulse
from ckptorch.runtime.execution import Execution

_TICK_S = 0.5
# The job's directory is usually on a file server that thousands of jobs share.
_LONGEST_BETWEEN_BEATS_S = 10.0


@contextmanager
def reporting(execution: Execution, directory: Path) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_beat, args=(execution, directory, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        write_pulse(directory, None)


def _beat(execution: Execution, directory: Path, done: threading.Event) -> None:
    began = measured = time.monotonic()
    used_s: dict[psutil.Process, float] = {}
    was_busy = False
    while not done.wait(_TICK_S):
        now = time.monotonic()
        if transfer := execution.transfer:
            moved = execution.store.moved_bytes - transfer.moved_before
            write_pulse(directory, Pulse(transfer.activity, None, None, moved, transfer.size))
        elif was_busy or now - measured >= min(measured - began, _LONGEST_BETWEEN_BEATS_S):
            before, used_s = used_s, _cpu_seconds(execution.processes())
            cpu_s = sum(seconds - before.get(process, 0) for process, seconds in used_s.items())
            percent = round(100 * cpu_s / (now - measured), 1)
            write_pulse(directory, Pulse("running", percent, execution.memory_bytes()))
            measured = now
        was_busy = transfer is not None


def _cpu_seconds(processes: list[psutil.Process]) -> dict[psutil.Process, float]:
    seconds = {}
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds[process] = times.user + times.system
    return seconds
