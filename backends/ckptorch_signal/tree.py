"""Reads and steers the job's process tree: who handles a signal, and which shells wait for them."""

import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ckptorch.sdk import wait_until

_SHELL = re.compile(r"(a|ba|da|k|mk|z|t?c|bsd-c)?sh\d*|busybox")
_AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
_TIME_TO_HALT_S = 10.0


@dataclass(frozen=True)
class Member:
    process: psutil.Process
    parent: "Member | None"
    program: str

    @property
    def is_shell(self) -> bool:
        return bool(_SHELL.fullmatch(self.program))

    def lineage(self) -> Iterator["Member"]:
        """Itself, then its ancestors."""
        yield self
        if self.parent:
            yield from self.parent.lineage()


def listeners(processes: Sequence[psutil.Process], number: int) -> list[Member]:
    """In each branch of the tree, the topmost process that is prepared for the signal.

    Its workers inherit the handler but have nothing to save, and a launcher such as mpirun passes
    the signal on itself. A shell counts only if nothing else does: it runs no trap while it waits.
    """
    prepared = [member for member in _members(processes) if _is_prepared(member, number)]
    candidates = [member for member in prepared if not member.is_shell] or prepared
    return [m for m in candidates if not any(up in candidates for up in list(m.lineage())[1:])]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def halt(processes: Sequence[psutil.Process]) -> bool:
    """SIGSTOP them. False if one is stuck in the kernel."""
    send(processes, signal.SIGSTOP)
    return wait_until(lambda: all(map(_is_at_rest, processes)), _TIME_TO_HALT_S)


def unreaped_status(process: psutil.Process) -> int | None:
    """A zombie's exit status, or minus its fatal signal. Raises `psutil.Error` once it's reaped."""
    if not process.is_running():
        raise psutil.NoSuchProcess(process.pid)
    if process.status() != psutil.STATUS_ZOMBIE:
        return None
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError as error:
        raise psutil.NoSuchProcess(process.pid) from error
    return os.waitstatus_to_exitcode(int(fields[49]))  # exit_code, field 52 in proc(5)


def reads_pipe(process: psutil.Process) -> bool:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:")
    return False


def _members(processes: Sequence[psutil.Process]) -> list[Member]:
    """`processes` has parents before their children."""
    members: dict[int, Member] = {}
    for process in processes:
        with suppress(psutil.Error, OSError):
            program = os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
            members[process.pid] = Member(process, members.get(process.ppid()), program)
    return list(members.values())


def _is_prepared(member: Member, number: int) -> bool:
    if member.program == "timeout":  # It would signal its whole process group, and later kill it.
        return False
    try:
        status = Path(f"/proc/{member.process.pid}/status").read_bytes()
    except OSError:
        return False

    def has(mask: bytes, number: int) -> bool:
        return bool(int(status.partition(b"\n" + mask)[2].split()[0], 16) >> (number - 1) & 1)

    def singles_out(mask: bytes) -> bool:
        """Nobody means SIGVTALRM: a set that holds it is a blanket one."""
        return has(mask, number) and not has(mask, signal.SIGVTALRM)

    if member.is_shell:  # With an EXIT trap, bash catches every fatal signal, and still dies.
        return singles_out(b"SigCgt:")
    return has(b"SigCgt:", number) or singles_out(b"SigBlk:") or _is_in_sigwait(member.process)


def _is_in_sigwait(process: psutil.Process) -> bool:
    """During that call, the awaited signals show as neither blocked nor caught."""
    with suppress(OSError):
        return b"sigtimedwait" in Path(f"/proc/{process.pid}/wchan").read_bytes()
    return False


def _is_at_rest(process: psutil.Process) -> bool:
    try:
        return process.status() in _AT_REST
    except psutil.Error:
        return True
