"""The first process of a container: it starts and reaps the others, and kills them when it ends.

It is never part of a checkpoint. It starts once per restore, so it imports little.
"""

import contextlib
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time

from ckptorch.sandbox import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LAST_PID = "/proc/sys/kernel/ns_last_pid"
_IPC_NAMESPACE = "/proc/self/ns/ipc"

# Schedulers and terminals send these to every process. The supervisor decides what they mean.
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def send(channel: socket.socket, message: object, descriptors: "list[int] | None" = None) -> None:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    socket.send_fds(channel, [len(body).to_bytes(4, "big")], descriptors or [])
    channel.sendall(body)


def receive(channel: socket.socket) -> "tuple[Any, list[int]]":
    header, descriptors, _, _ = socket.recv_fds(channel, 4, 16)
    size, body = int.from_bytes(header, "big"), b""
    while len(body) < size and (part := channel.recv(size - len(body))):
        body += part
    return marshal.loads(body), descriptors  # EOFError if the other side is gone


def _shift_clocks(clocks: "dict[int, int]") -> None:
    """Continue the children's clocks from these nanoseconds. A jump back would stall `sleep`."""
    try:
        linux.unshare(linux.CLONE_NEWTIME)
    except OSError:
        return  # Before Linux 5.6.
    with open("/proc/self/timens_offsets") as file:
        inherited = [int(s) * 10**9 + int(ns) for _, s, ns in map(str.split, file)]
    for clock, offset in zip((time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME), inherited, strict=True):
        seconds, rest = divmod(offset + clocks[clock] - time.clock_gettime_ns(clock), 10**9)
        linux.write_setting("/proc/self/timens_offsets", f"{clock} {seconds} {rest}")


def _become_pid_1(plan: "dict[str, Any]") -> None:
    binds, clocks, network = plan["binds"], plan["clocks"], plan["network"]
    kinds = linux.CLONE_NEWPID | (linux.CLONE_NEWNET if network else 0)
    linux.enter_namespaces(kinds, plan["within"])
    if plan["ipc"]:
        with contextlib.suppress(OSError):  # A site may forbid this kind alone.
            linux.unshare(linux.CLONE_NEWIPC)
    if network:
        linux.bring_up_loopback()
    if clocks:
        _shift_clocks(clocks)
    if child := os.fork():
        os.closerange(3, 1024)
        os.waitpid(child, 0)
        os._exit(0)
    linux.die_with_parent()
    sources = {target: linux.fd_path(source) for target, source in binds.items()}
    linux.mount_private_proc_and_shm()
    with contextlib.suppress(FileNotFoundError):
        # A terminal is restored under its old number, which somebody else may have on this node.
        linux.mount("devpts", "/dev/pts", "devpts", options="newinstance,ptmxmode=666,mode=600")
    for target in sorted(sources):
        linux.make_mount_point(target)
        linux.bind(sources[target], target)


def _execute(request: "dict[str, Any]", descriptors: "list[int]") -> None:
    os.setsid()
    if request["helper"]:
        linux.die_with_parent()
    for number in (*_IGNORED, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Opened in here: CRIU refuses descriptors from another mount namespace.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for descriptor, number in zip(descriptors, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for kind, limits in request["limits"].items():
        resource.setrlimit(kind, limits)
    if request["umask"] is not None:
        os.umask(request["umask"])
    if request["own_ipc"]:
        linux.unshare(linux.CLONE_NEWIPC)
    if request["privileged"] and os.geteuid():
        linux.pass_on_capabilities()
    if request["fixed_addresses"]:
        linux.disable_address_randomisation()
    os.chdir(request["cwd"])
    os.execve(request["argv"][0], request["argv"], request["env"])


def _spawn(request: "dict[str, Any]", descriptors: "list[int]") -> int:
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _execute(request, descriptors)
        except BaseException as error:
            os.write(writer, os.fsencode(str(error)))
        os._exit(127)
    for descriptor in (writer, *descriptors):
        os.close(descriptor)
    with open(reader, "rb") as pipe:
        if failure := pipe.read():
            raise OSError(os.fsdecode(failure))
    return pid


def _reap(statuses: "dict[int, int]") -> None:
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[reaped[0]] = os.waitstatus_to_exitcode(reaped[1])


def _system_v_objects(users: "list[int] | None") -> "list[str]":
    """The kind of each object. With `users`, only of those that show one of these processes."""
    found = []
    for kind in ("sem", "shm", "msg"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/sysvipc/{kind}") as table:
            names, *rows = map(str.split, table)
            for row in rows:
                pids = {int(n) for name, n in zip(names, row, strict=False) if name.endswith("pid")}
                if users is None or pids.intersection(users):
                    found.append(kind)
    return found


def _serve(channel: socket.socket, has_own_ipc: bool) -> None:
    statuses: dict[int, int] = {}
    while True:
        asked = select.select([channel], [], [], 1)[0]
        _reap(statuses)
        if not asked:
            continue
        (operation, argument), descriptors = receive(channel)
        try:
            result: object = None
            if operation == "socket":
                with socket.socket(*argument) as made:
                    send(channel, (None, None), [made.fileno()])
                continue
            if operation == "spawn":
                result = pid = _spawn(argument, descriptors)
                statuses.pop(pid, None)
            elif operation == "poll":
                result = statuses.get(argument)
            elif operation == "set_last_pid":
                linux.write_setting(LAST_PID, str(argument))
            elif operation == "last_pid":
                with open(LAST_PID) as file:
                    result = int(file.read())
            elif operation == "system_v":
                result = _system_v_objects(None if has_own_ipc else argument)
            elif operation == "make_queue":
                linux.make_message_queue(*argument)
            elif operation == "show_files":
                linux.show_files(argument)
            elif operation == "set_hostname":
                linux.unshare(linux.CLONE_NEWUTS)
                socket.sethostname(argument)
            elif operation == "clocks":
                result = {clock: time.clock_gettime_ns(clock) for clock in argument}
            send(channel, (None, result))
        except OSError as error:
            send(channel, (str(error), None))


def _kill_descendants() -> None:
    """Kill children until none is left: as a subreaper, this process inherits theirs."""
    own = str(os.getpid())
    with contextlib.suppress(ChildProcessError):
        while True:
            if own == "1":
                with contextlib.suppress(ProcessLookupError):
                    os.kill(-1, signal.SIGKILL)  # All in this namespace, at one instant.
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
                    if file.read().rpartition(b")")[2].split()[1].decode() == own:
                        os.kill(int(pid), signal.SIGKILL)
            os.wait()


def main() -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        plan, _ = receive(channel)
        hosts_ipc, queues = os.readlink(_IPC_NAMESPACE), None
        try:
            if plan["namespaces"]:
                _become_pid_1(plan)
            else:
                linux.adopt_orphans()
        except OSError as error:
            send(channel, (str(error), None))
            return
        if has_own_ipc := os.readlink(_IPC_NAMESPACE) != hosts_ipc:
            with contextlib.suppress(OSError):  # The kernel was built without them.
                queues = linux.open_message_queues()
        send(channel, (None, (has_own_ipc, queues)))
        _serve(channel, has_own_ipc)
    # The kernel would empty a PID namespace by itself, but the job's CPU time would go uncounted.
    _kill_descendants()
