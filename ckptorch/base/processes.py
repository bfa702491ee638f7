"""Identifies, starts and waits for processes, and reads the ends of their logs."""

import functools
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Identity(Struct, frozen=True):
    """A process, in terms that neither a reused pid nor a changed clock can confuse."""

    host: str
    pid_space: str
    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> "Identity":
        return cls(socket.gethostname(), _pid_space(), pid, _start_tick(pid) or 0)

    def is_alive(self) -> bool | None:
        """None if the process is on another host or in another PID namespace."""
        if self.pid_space != _pid_space():
            return None
        return _start_tick(self.pid) == self.started


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.cache
def _pid_space() -> str:
    return f"{boot_id()[:13]}-{os.stat('/proc/self/ns/pid').st_ino}"


def _start_tick(pid: int) -> int | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else int(fields[18])


def python_command(module: str, *arguments: str | Path) -> tuple[str, ...]:
    """A command that calls `module.main`. With `-m`, a user's random.py could hide Python's."""
    code = f"import sys; sys.path = list(filter(None, sys.path)); import {module} as m; m.main()"
    return (sys.executable, "-c", code, *map(str, arguments))


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def describe_status(status: int) -> str:
    """Put an exit status, or minus a fatal signal, into words."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def wait_until(condition: Callable[[], object], timeout: float, longest_nap: float = 0.01) -> bool:
    """Poll until `condition` holds. Returns False if `timeout` seconds pass first."""
    end, nap = time.monotonic() + timeout, 0.001
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(nap)
        nap = min(nap * 1.5, longest_nap)
    return True


def last_lines(path: Path, count: int, width: int | None = 200) -> list[str]:
    """The end of a log as a terminal would show it, so a progress bar has only its last state."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
            text = _TERMINAL_ESCAPE.sub("", file.read().decode(errors="replace"))
    except OSError:
        return []
    lines = (line.rstrip().rpartition("\r")[2].expandtabs() for line in text.split("\n"))
    return [line[:width] for line in lines if line][-count:]


def log_tail(path: Path, lines: int = 4) -> str:
    """The end of a program's log, joined into one line for an error message."""
    return " | ".join(line.strip() for line in last_lines(path, lines, width=None))
