"""Lists a job's processes cheaply enough to do so many times a second."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil


class Descendants:
    """Reads only the processes that are new on the node, where psutil reads all of them each time.

    `exact` lists the job's processes the slow way. It is asked when `init` has a new child, which
    may be an engine's helper.
    """

    def __init__(self, init: int, exact: Callable[[], Iterable[psutil.Process]]) -> None:
        self._init = init
        self._exact = exact
        self._listed: set[tuple[int, int]] = set()
        self._members: set[int] = set()

    def pids(self) -> set[int]:
        # The inode tells a process from an earlier one with the same pid.
        listed = {(int(e.name), e.inode()) for e in os.scandir("/proc") if e.name.isdecimal()}
        self._members &= {pid for pid, _ in listed}
        parents, unseen = {}, {pid for pid, _ in listed - self._listed}
        for pid in unseen:
            with suppress(psutil.Error):
                parents[pid] = psutil.Process(pid).ppid()
        self._listed = listed
        self._members -= unseen
        # Nor is it known whose the child of a process is that ended before it could be read.
        if {self._init, *(unseen - parents.keys())}.intersection(parents.values()):
            self._members = {process.pid for process in self._exact()}
        while new := {
            pid for pid in parents.keys() - self._members if parents[pid] in self._members
        }:
            self._members |= new
        return set(self._members)
