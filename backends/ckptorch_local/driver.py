"""The detached process that stands in for a queue: runs its arguments until they are done."""

import os
import signal
import subprocess
import sys

from ckptorch.errors import EXIT_UNFINISHED

VARIABLE = "CKPTORCH_LOCAL_DRIVER"


def main() -> None:
    # Leave the submitter, who would otherwise have to reap this process, and tell it our pid.
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ[VARIABLE] = str(os.getpid())
    allocation: subprocess.Popen[bytes] | None = None
    ended = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal ended
        ended = True
        if allocation:
            allocation.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    while not ended:
        allocation = subprocess.Popen(sys.argv[1:])
        # A killed allocation is like a failed node. The job's own limits end any loop of them.
        if allocation.wait() not in (EXIT_UNFINISHED, -signal.SIGKILL):
            break
