"""Finds the job's processes that handle a signal, sends it, and reads their exit statuses."""

import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ckptorch.sdk import wait_until
from ckptorch.sdk.engine_tools import send_signal

_SHELL = re.compile(r"(a|ba|da|k|mk|z|t?c|bsd-c)?sh\d*|busybox")
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
_STOP_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class ProcessNode:
    process: psutil.Process
    parent: "ProcessNode | None"
    program: str

    @property
    def is_shell(self) -> bool:
        return bool(_SHELL.fullmatch(self.program))

    def ancestors(self) -> list["ProcessNode"]:
        """Its parent first."""
        return [self.parent, *self.parent.ancestors()] if self.parent else []


def find_handlers(processes: Sequence[psutil.Process], number: int) -> list[ProcessNode]:
    """In each branch of the tree, the topmost process that handles the signal.

    Its workers inherit the handler but have nothing to save, and a launcher such as mpirun passes
    the signal on itself. A shell counts only if nothing else does: it runs no trap while it waits.
    """
    handling = [node for node in _process_tree(processes) if _handles_signal(node, number)]
    candidates = [node for node in handling if not node.is_shell] or handling
    return [node for node in candidates if not any(up in candidates for up in node.ancestors())]


def stop(processes: Sequence[psutil.Process]) -> bool:
    """Send SIGSTOP and wait for it to act. Returns False if a process is stuck in the kernel."""
    send_signal(processes, signal.SIGSTOP)
    return wait_until(lambda: all(map(_is_stopped, processes)), _STOP_TIMEOUT_S)


def _zombie_status(process: psutil.Process) -> int | None:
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


def _process_tree(processes: Sequence[psutil.Process]) -> list[ProcessNode]:
    """`processes` has parents before their children."""
    nodes: dict[int, ProcessNode] = {}
    for process in processes:
        with suppress(psutil.Error, OSError):
            program = os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
            nodes[process.pid] = ProcessNode(process, nodes.get(process.ppid()), program)
    return list(nodes.values())


def _handles_signal(node: ProcessNode, number: int) -> bool:
    if node.program == "timeout":  # It would signal its whole process group, and later kill it.
        return False
    try:
        status = Path(f"/proc/{node.process.pid}/status").read_bytes()
    except OSError:
        return False

    def has(mask: bytes, number: int) -> bool:
        return bool(int(status.partition(b"\n" + mask)[2].split()[0], 16) >> (number - 1) & 1)

    def has_specifically(mask: bytes) -> bool:
        """No program asks for SIGVTALRM, so a mask that holds it simply holds every signal."""
        return has(mask, number) and not has(mask, signal.SIGVTALRM)

    if node.is_shell:  # With an EXIT trap, bash catches every fatal signal, and still dies.
        return has_specifically(b"SigCgt:")
    return has(b"SigCgt:", number) or has_specifically(b"SigBlk:") or _is_in_sigwait(node.process)


def _is_in_sigwait(process: psutil.Process) -> bool:
    """During that call, the awaited signals show as neither blocked nor caught."""
    with suppress(OSError):
        return b"sigtimedwait" in Path(f"/proc/{process.pid}/wchan").read_bytes()
    return False


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() in _STOPPED
    except psutil.Error:
        return True


class SaveRequest:
    """Stops each shell that waits for one of the `handlers`, and then sends them the signal.

    Such a shell would hide the program's exit status: `train | tee log` has the status of tee, and
    `train; test` goes on to test half a model. While the shell is stopped its child stays a zombie,
    whose status can be read.
    """

    def __init__(self, handlers: Sequence[ProcessNode], number: int) -> None:
        self._shells = [up.process for node in handlers for up in node.ancestors() if up.is_shell]
        self._awaited: list[psutil.Process] = []
        self._stopped_shells: list[psutil.Process] = []
        for handler in handlers:
            for node in (handler, *handler.ancestors()):
                if node.parent and node.parent.is_shell:
                    self._awaited.append(node.process)
                    self._stopped_shells.append(node.parent.process)
                    break
        stop(self._stopped_shells)
        send_signal((handler.process for handler in handlers), number)

    def exit_statuses(self) -> list[int] | None:
        """The statuses of the shells' children, once all have ended. Always None without shells,
        and empty if a shell has already reaped its child."""
        try:
            statuses = [_zombie_status(process) for process in self._awaited]
        except psutil.Error:
            return []
        known = [status for status in statuses if status is not None]
        return known if statuses and len(known) == len(statuses) else None

    def kill_shells(self) -> None:
        """The rest of their scripts must run only once the program has really finished."""
        send_signal(reversed(self._shells), signal.SIGKILL)

    def continue_shells(self) -> None:
        send_signal(self._stopped_shells, signal.SIGCONT)
