"""Holds a job's processes, so that none outlives its supervisor."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ckptorch.errors import EngineError
from ckptorch.sandbox import init

Limits = Mapping[int, tuple[int, int]]


class NamespaceError(EngineError):
    """Namespaces are switched off here, or could not be set up."""


class _MountPoints:
    """Creates missing mount points, and removes them again unless another job is using them too.
    Removing a directory detaches what is mounted on it, in every namespace."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._made: list[Path] = []
        self._locks: dict[Path, int] = {}
        for target in map(Path, targets):
            self._made += [path for path in (target, *target.parents) if not os.path.lexists(path)]
            with contextlib.suppress(OSError):
                target.mkdir(parents=True, exist_ok=True)
                self._locks[target] = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(self._locks[target], fcntl.LOCK_SH | fcntl.LOCK_NB)

    def release(self) -> None:
        for path in sorted(self._made, reverse=True):
            if not self._is_shared(path):
                with contextlib.suppress(OSError):
                    path.rmdir()
        for descriptor in self._locks.values():
            os.close(descriptor)
        self._made, self._locks = [], {}

    def _is_shared(self, path: Path) -> bool:
        try:
            if path in self._locks:
                fcntl.flock(self._locks[path], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


class Container:
    """An init process and its descendants.

    With `namespaces` they get their own PIDs, IPC objects, /dev/shm and clocks, and see each
    directory in `binds` at the path that is its key. Their other files are those of this process,
    or of the process `within`. `own_network` leaves them only a loopback of their own, and without
    `own_ipc` they share the node's IPC objects.
    Process ids passed in and out are the container's own.
    """

    def __init__(
        self,
        *,
        namespaces: bool,
        binds: Mapping[str, str] | None = None,
        clocks: Mapping[int, int] | None = None,
        own_network: bool = False,
        own_ipc: bool = True,
        within: int | None = None,
    ) -> None:
        self.has_namespaces = namespaces
        self._helpers: set[int] = set()
        self._lock = threading.Lock()
        binds = dict(binds or {})
        self._mount_points = _MountPoints(target for target in binds if binds[target] != target)
        self._channel, theirs = socket.socketpair()
        package_root = str(Path(__file__).parents[2])
        code = (
            f"import sys; sys.path.append({package_root!r}); import {init.__name__} as i; i.main()"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", code, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                cwd="/",
            )
        plan = {"namespaces": namespaces, "binds": binds, "within": within, "ipc": own_ipc}
        try:
            reply = self._exchange(plan | {"clocks": dict(clocks or {}), "network": own_network})
        except EngineError as error:
            self.close()
            raise NamespaceError(f"cannot set up user and PID namespaces ({error})") from error
        self.has_own_ipc: bool = reply[0]
        outer, queues = psutil.Process(self._process.pid), reply[1]
        self._init = outer.children()[0] if namespaces else outer
        self.message_queues = Path(f"/proc/{self._init.pid}/fd/{queues}") if queues else None
        """A directory with the container's own POSIX message queues, if it can have any."""

    @property
    def root(self) -> Path:
        """The file system as the container sees it."""
        return Path(f"/proc/{self._init.pid}/root")

    def spawn(
        self,
        argv: Sequence[str | Path],
        *,
        env: Mapping[str, str],
        log: Path,
        cwd: str = "/",
        helper: bool = False,
        privileged: bool = False,
        fixed_addresses: bool = False,
        own_ipc: bool = False,
        descriptors: Mapping[int, int] | None = None,
        limits: Limits | None = None,
        umask: int | None = None,
    ) -> int:
        """Start a program in a session of its own, with its output in `log`.

        A `helper` is not counted among the job's processes. A `privileged` program has the
        capabilities of the container's user namespace. With `own_ipc` it does not share the
        container's IPC objects. `descriptors` maps numbers in the new process to descriptors in
        this one.
        """
        descriptors = descriptors or {}
        request = {
            "argv": [str(word) for word in argv],
            "env": dict(env),
            "log": str(log),
            "cwd": cwd,
            "helper": helper,
            "privileged": privileged,
            "fixed_addresses": fixed_addresses,
            "own_ipc": own_ipc,
            "descriptors": list(descriptors),
            "limits": dict(limits or {}),
            "umask": umask,
        }
        try:
            pid: int = self._exchange(("spawn", request), list(descriptors.values()))
        except EngineError as error:
            raise EngineError(f"cannot start {argv[0]}: {error}") from error
        if helper:
            self._helpers.add(pid)
        return pid

    def poll(self, pid: int) -> int | None:
        """The exit status of a spawned process, or minus its fatal signal, once it has ended."""
        status: int | None = self._exchange(("poll", pid))
        if status is not None:
            self._helpers.discard(pid)
        return status

    def set_last_pid(self, pid: int) -> None:
        self._exchange(("set_last_pid", pid))

    def last_pid(self) -> int:
        pid: int = self._exchange(("last_pid", None))
        return pid

    def system_v_objects(self) -> list[str]:
        """`sem`, `shm` or `msg` for each of the job's System V objects.

        Without an IPC namespace, the job's semaphores cannot be told from others, and are left out.
        """
        users = [] if self.has_namespaces else [process.pid for process in self.processes()]
        kinds: list[str] = self._exchange(("system_v", users))
        return kinds

    def make_message_queue(self, name: str, capacity: int, message_size: int) -> None:
        self._exchange(("make_queue", (name, capacity, message_size)))

    def show_files(self, files: Mapping[str, str]) -> None:
        """Show each file at the path that is its key. A folder that lacks one becomes read-only."""
        self._exchange(("show_files", dict(files)))

    def set_hostname(self, name: str) -> None:
        """For the programs that are spawned from now on."""
        self._exchange(("set_hostname", name))

    def new_socket(self, family: int, kind: int, protocol: int) -> socket.socket:
        """A new socket on the container's network."""
        _, (descriptor,) = self._ask(("socket", (int(family), int(kind), int(protocol))))
        os.set_inheritable(descriptor, False)
        return socket.socket(family, kind, protocol, descriptor)

    def clocks(self) -> dict[int, int]:
        readings: dict[int, int] = self._exchange(
            ("clocks", [time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME])
        )
        return readings

    def roots(self) -> list[psutil.Process]:
        """The init process's children, except helpers."""
        try:
            return [p for p in self._init.children() if self._pid_inside(p) not in self._helpers]
        except psutil.NoSuchProcess:
            return []

    def processes(self, *, helpers: bool = False) -> list[psutil.Process]:
        if (listed := self._listed_processes(helpers)) is not None:
            return listed
        found = []
        for root in [self._init] if helpers else self.roots():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [root, *root.children(recursive=True)]
        return found

    def host_pids(self, *, helpers: bool = False) -> dict[int, int]:
        """This host's id for each of `processes`, by the container's."""
        found = {self._pid_inside(each): each.pid for each in self.processes(helpers=helpers)}
        return {inside: pid for inside, pid in found.items() if inside}

    def kill_helper(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in self._init.children():
                if self._pid_inside(child) == pid:
                    for process in (child, *child.children(recursive=True)):
                        process.kill()

    def close(self) -> None:
        """Kill every process, and return once they are gone."""
        self._channel.close()
        self._process.wait()
        self._mount_points.release()

    def _listed_processes(self, helpers: bool) -> list[psutil.Process] | None:
        """From the kernel's lists of children, or None unless those prove to be complete.

        psutil looks at every process of the node instead, which would be most of a save's pause.
        """
        if not self.has_namespaces:
            return None
        with contextlib.suppress(OSError, psutil.Error):
            found, unseen = [self._init], set(filter(str.isdigit, os.listdir(self.root / "proc")))
            left_out = set() if helpers else {self._init}
            for parent in found:
                if (inside := self._pid_inside(parent)) in self._helpers and not helpers:
                    left_out.add(parent)
                unseen.discard(str(inside))
                for thread in os.listdir(f"/proc/{parent.pid}/task"):
                    with open(f"/proc/{parent.pid}/task/{thread}/children", "rb") as file:
                        children = [psutil.Process(int(pid)) for pid in file.read().split()]
                    found += children
                    if parent in left_out and parent is not self._init:
                        left_out.update(children)
            if not unseen:
                return [each for each in dict.fromkeys(found) if each not in left_out]
        return None

    def _pid_inside(self, process: psutil.Process) -> int | None:
        if not self.has_namespaces:
            return process.pid
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status", "rb") as status:
            return next(int(line.split()[-1]) for line in status if line.startswith(b"NSpid:"))
        return None

    def _exchange(self, message: object, descriptors: list[int] | None = None) -> Any:
        return self._ask(message, descriptors)[0]

    def _ask(self, message: object, descriptors: list[int] | None = None) -> tuple[Any, list[int]]:
        try:
            with self._lock:
                init.send(self._channel, message, descriptors)
                (error, result), received = init.receive(self._channel)
        except (EOFError, OSError) as lost:
            raise EngineError("the job's init process was killed") from lost
        if error:
            raise EngineError(error)
        return result, received
