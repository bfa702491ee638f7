"""One request to save: the signal, and the exit statuses that answer it."""

import signal
from collections.abc import Sequence

import psutil

from ckptorch_signal import tree


class SaveRequest:
    """Sends the signal, having stopped each shell that waits for a listener.

    Such a shell would hide the answer: `train | tee log` has the status of tee, and `train; test`
    goes on to test half a model. While the shell is stopped its child stays a zombie, whose status
    can be read.
    """

    def __init__(self, listeners: Sequence[tree.Member], number: int) -> None:
        self._shells = [
            up.process for m in listeners for up in list(m.lineage())[1:] if up.is_shell
        ]
        self._awaited: list[psutil.Process] = []
        self._held: list[psutil.Process] = []
        for listener in listeners:
            for member in listener.lineage():
                if member.parent and member.parent.is_shell:
                    self._awaited.append(member.process)
                    self._held.append(member.parent.process)
                    break
        tree.halt(self._held)
        tree.send((listener.process for listener in listeners), number)

    def answers(self) -> list[int] | None:
        """The statuses of the shells' children, once all have ended. Always None without shells,
        and empty if a shell got there first."""
        try:
            statuses = [tree.unreaped_status(process) for process in self._awaited]
        except psutil.Error:
            return []
        known = [status for status in statuses if status is not None]
        return known if statuses and len(known) == len(statuses) else None

    def end_shells(self) -> None:
        """The rest of their scripts is for the run that finishes."""
        tree.send(reversed(self._shells), signal.SIGKILL)

    def release_shells(self) -> None:
        tree.send(self._held, signal.SIGCONT)
