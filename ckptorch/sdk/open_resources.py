"""What running processes hold besides memory and files: sockets, devices and kernel objects."""

import os
import re
import signal
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from ckptorch.sdk.engine import Trait

__all__ = [
    "socket_inodes", "tcp_sockets_to_others", "unix_sockets_to_others",
    "tcp_table", "TcpRow", "TcpState", "Address", "plain_address", "describe_process",
]  # fmt: skip

Address = tuple[str, int]

_DESCRIPTORS: dict[Trait, re.Pattern[str]] = {
    "infiniband": re.compile(r"/dev/(infiniband/.*|hfi1.*|cxi\d+)"),
    "io_uring": re.compile(r"anon_inode:\[io_uring\]"),
    "kernel object": re.compile(
        r"anon_inode:(?!inotify|\[(event(fd|poll)|(signal|timer|pid)fd)).*"
    ),
    "device": re.compile(r"/dev/(?!(null|zero|full|u?random|tty\d*|ptmx|kmsg|net/tun)$|pts/).*"),
}
_MPI_LIBRARY = re.compile(r"/(libmpi(ch)?\.so[.\d]*)$", re.MULTILINE)
_DYNAMIC_LINKER = re.compile(r"/ld(-[^/]*|64)\.so")
_OPEN_MPI_LAUNCHERS = ("orterun", "prterun")
# A DataLoader's worker catches these, and unlike Python's `faulthandler` not SIGILL.
_WORKER_SIGNALS = {signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE, signal.SIGTERM}
# The kernel lists memory that never had a name as a deleted file too.
_DELETED_FILE = re.compile(
    r"\d +(/(?!memfd:|SYSV|dev/zero|dev/hugepages/|anon_hugepage|\[aio\]).*) \(deleted\)$",
    re.MULTILINE,
)


class TcpState(IntEnum):
    ESTABLISHED = 1
    SYN_RECV = 3
    FIN_WAIT1 = 4
    FIN_WAIT2 = 5
    CLOSE = 7
    CLOSE_WAIT = 8
    LAST_ACK = 9
    LISTEN = 10
    CLOSING = 11


class TcpRow(NamedTuple):
    local: Address
    remote: Address
    state: int
    unread: int
    inode: int
    """0 for a socket that is not yet accepted, or already closed."""


def traits_of(pids: Iterable[int], saved: re.Pattern[str] | None = None) -> dict[Trait, str]:
    """Each trait that these processes show, with the process and the descriptor behind it.

    The first process is taken to be in the namespaces that the job was started in. Devices whose
    paths match `saved` are taken care of, and show no trait.
    """
    found: dict[Trait, str] = {}
    usual: list[str] = []
    first_with_torch = ""
    sockets: dict[int, set[int]] = {}
    for pid in pids:
        with suppress(OSError):  # It has just exited.
            if inodes := socket_inodes([pid]):
                sockets[pid] = inodes
            namespaces = [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "pid", "user")]
            usual = usual or namespaces
            mappings = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
            clauses = [*_traits_of_descriptors(pid, saved), *_traits_of_mappings(mappings)]
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _OPEN_MPI_LAUNCHERS:
                clauses.append(("mpi launcher", "starts the ranks of Open MPI"))
            if "/libtorch_python.so" in mappings:
                # Workers come and go with each epoch, so name the process that lasts.
                if first_with_torch and _is_loader_worker(pid):
                    found["data loader"] = f"{first_with_torch} has a DataLoader with workers"
                first_with_torch = first_with_torch or describe_process(pid)
            if namespaces != usual:
                clauses.append(("namespaces", "runs in a container or sandbox of its own"))
            for trait, clause in clauses:
                found.setdefault(trait, f"{describe_process(pid)} {clause}")
    with suppress(OSError):
        if len(sockets) > 1 and (server := _server_of_its_peers(sockets)):
            found["tcp cluster"] = server
    return found


def _server_of_its_peers(sockets: Mapping[int, set[int]]) -> str | None:
    """Names a process that listens on a port to which another of these is connected."""
    owners = {inode: pid for pid, inodes in sockets.items() for inode in inodes}
    rows = [row for row in tcp_table() if row.inode in owners]
    servers = {row.local[1]: owners[row.inode] for row in rows if row.state == TcpState.LISTEN}
    for row in rows:
        port = row.remote[1]
        if port in servers and servers[port] != owners[row.inode]:
            return f"{describe_process(servers[port])} serves the job's other processes over TCP"
    return None


def _traits_of_descriptors(pid: int, saved: re.Pattern[str] | None) -> Iterator[tuple[Trait, str]]:
    for number, target in _descriptors_of(pid):
        if saved and saved.fullmatch(target):
            continue
        fitting = (trait for trait, kind in _DESCRIPTORS.items() if kind.fullmatch(target))
        trait = next(fitting, None)
        if trait and (trait != "device" or Path(f"/proc/{pid}/fd/{number}").is_char_device()):
            what = target.removeprefix("anon_inode:").strip("[]")
            yield trait, f"has {what} open as descriptor {number}"
        elif target.startswith("/"):
            with suppress(FileNotFoundError):  # It has just been closed.
                details = Path(f"/proc/{pid}/fdinfo/{number}").read_bytes()
                if b" FLOCK " in details:
                    yield "flock", f"has locked {target} with flock, as descriptor {number}"
                # A pipe has no position. A look at every file would burden its server.
                if details.startswith(b"pos:\t0\n") and Path(f"/proc/{pid}/fd/{number}").is_fifo():
                    yield "named pipe", f"has the named pipe {target} open as descriptor {number}"


def _is_loader_worker(pid: int) -> bool:
    status = Path(f"/proc/{pid}/status").read_bytes()
    mask = int(status.partition(b"\nSigCgt:")[2].split()[0], 16)
    caught = {each for each in (*_WORKER_SIGNALS, signal.SIGILL) if mask >> (each - 1) & 1}
    return caught == _WORKER_SIGNALS or status.startswith(b"Name:\tpt_data_worker\n")


def _traits_of_mappings(mappings: str) -> Iterator[tuple[Trait, str]]:
    if "[stack]" in mappings and not _DYNAMIC_LINKER.search(mappings):
        yield "static process", "is statically linked"
    if library := _MPI_LIBRARY.search(mappings):
        yield "mpi", f"uses {library[1]}"
    if " (deleted)" in mappings and (file := _DELETED_FILE.search(mappings)):
        yield "deleted mapping", f"has the deleted or replaced file {file[1]} in its memory"


def describe_process(pid: int) -> str:
    """Its command line and id, for a message."""
    words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    command = " ".join(" ".join([os.path.basename(words[0]), *words[1:]]).split())
    command = command or os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes()).strip()
    return f"`{command if len(command) <= 60 else command[:57] + '...'}` (process {pid})"


def _descriptors_of(pid: int) -> Iterator[tuple[int, str]]:
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                yield int(number), os.readlink(f"/proc/{pid}/fd/{number}")


def socket_inodes(pids: Iterable[int]) -> set[int]:
    targets = (target for pid in pids for _, target in _descriptors_of(pid))
    return {int(target[8:-1]) for target in targets if target.startswith("socket:[")}


def plain_address(address: Address) -> Address:
    """The same for both ends of a connection, even if only one of them speaks IPv6."""
    return address[0].removeprefix("::ffff:").partition("%")[0], address[1]


def tcp_table(process: Path = Path("/proc/self")) -> list[TcpRow]:
    """All the TCP sockets on the network of this process, or of the one with that directory."""

    def address(text: str) -> Address:
        host, port = text.split(":")
        words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
        family = socket.AF_INET if len(words) == 1 else socket.AF_INET6
        packed = struct.pack(f"={len(words)}I", *words)
        return plain_address((socket.inet_ntop(family, packed), int(port, 16)))

    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # IPv6 is switched off.
            for line in (process / "net" / table).read_text().splitlines()[1:]:
                _, local, remote, state, queues, *rest = line.split()
                numbers = int(state, 16), int(queues.split(":")[1], 16), int(rest[4])
                rows.append(TcpRow(address(local), address(remote), *numbers))
    return rows


def tcp_sockets_to_others(ours: set[int]) -> set[int]:
    """Those of these inodes that are connected, or connecting, to somebody else's socket."""
    table = tcp_table()
    rows = [row for row in table if row.inode in ours]
    owned = {(row.local, row.remote) for row in table if row.inode}
    ends = {(row.local, row.remote) for row in rows}
    listeners = {row.local for row in rows if row.state == TcpState.LISTEN}

    def is_ours(row: TcpRow) -> bool:
        host, port = row.remote
        targets = {(each, port) for each in (host, "0.0.0.0", "::")}
        # A peer on this host that has closed its socket may have been ours, and cannot be harmed.
        has_closed = row.state == TcpState.CLOSE_WAIT and (row.remote, row.local) not in owned
        is_near = host == row.local[0] or host.startswith("127.")
        return (row.remote, row.local) in ends or (
            is_near and bool(has_closed or targets & listeners)
        )

    return {row.inode for row in rows if row.state != TcpState.LISTEN and not is_ours(row)}


def unix_sockets_to_others(ours: set[int]) -> set[int]:
    """Those of these inodes that are connected to somebody else's Unix socket."""
    peer, unaccepted, found = 2, 3, set[int]()
    for inode, attributes in _unix_table():
        if inode not in ours:
            found |= ours.intersection(attributes.get(unaccepted, ()))
        elif any(other and other not in ours for other in attributes.get(peer, ())):
            found.add(inode)
    return found


def _unix_table() -> Iterator[tuple[int, dict[int, list[int]]]]:
    """Each Unix socket's inode and attributes, as sock_diag(7) gives them."""
    sock_diag, by_family, dump, peers_and_unaccepted = 4, 20, 0x301, 0x4 | 0x8
    request = struct.pack("=B3xiII8x", socket.AF_UNIX, -1, 0, peers_and_unaccepted)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, sock_diag) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(request), by_family, dump) + request)
        while True:
            reply = memoryview(kernel.recv(1 << 16))
            while reply:
                size, kind = struct.unpack_from("=IH", reply)
                if kind != by_family:
                    return
                rest, attributes = reply[32:size], {}
                while rest:
                    length, name = struct.unpack_from("=HH", rest)
                    attributes[name] = list(rest[4 : length - length % 4].cast("I"))
                    rest = rest[(length + 3) & ~3 :]
                yield struct.unpack_from("=I", reply, 20)[0], attributes
                reply = reply[(size + 3) & ~3 :]
