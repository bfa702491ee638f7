"""The detached process that stands in for a queue: runs commands until they are done."""

import json
import os
import signal
import subprocess
import sys
from collections import deque

import msgspec

from ckptorch.sdk import EXIT_UNFINISHED, open_private

VARIABLE = "CKPTORCH_LOCAL_DRIVER"


class Task(msgspec.Struct, frozen=True):
    command: tuple[str, ...]
    log: str
    label: str = ""
    """Tells an array's tasks apart."""


class Plan(msgspec.Struct, frozen=True):
    """What the driver reads from its standard input."""

    tasks: tuple[Task, ...]
    parallel: int = 1


def _start(task: Task) -> "subprocess.Popen[bytes]":
    with open(task.log, "ab", opener=open_private) as log:
        env = {**os.environ, VARIABLE: f"{os.getpid()}:{task.label}"}
        return subprocess.Popen(
            task.command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def _drive(plan: Plan) -> None:
    waiting = deque(plan.tasks)
    running: dict[int, tuple[subprocess.Popen[bytes], Task]] = {}
    ended = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal ended
        ended = True
        for pid in running:
            os.kill(pid, number)

    signal.signal(signal.SIGTERM, pass_on)
    while running or (waiting and not ended):
        if waiting and not ended and len(running) < plan.parallel:
            task = waiting.popleft()
            try:
                allocation = _start(task)
            except OSError as error:  # The task has been removed.
                print(error, file=sys.stderr)
            else:
                running[allocation.pid] = (allocation, task)
            continue
        child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        allocation, task = running.pop(child.si_pid if child else 0)
        # A killed allocation is like a failed node. The job's own limits end any loop of them.
        if allocation.wait() in (EXIT_UNFINISHED, -signal.SIGKILL):
            waiting.appendleft(task)


def main() -> None:
    # The standard decoder, unlike msgspec's, reads file names that are not valid UTF-8.
    plan = msgspec.convert(json.load(sys.stdin), Plan)
    # Leave the submitter, who would otherwise have to reap this process, and tell it our pid.
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _drive(plan)
