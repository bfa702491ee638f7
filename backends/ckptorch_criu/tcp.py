"""Saves and rebuilds a job's TCP sockets, on the host's own network and without privileges.

A connection with both ends in the job is made anew, with the bytes that were on their way. One to
anybody else is left alone by a save, and comes back as one that its peer has reset.
"""

import errno
import fcntl
import select
import socket
import struct
import termios
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptorch.sdk import EngineError, UnfitNodeError, wait_until
from ckptorch.sdk.open_resources import Address, TcpRow, TcpState, plain_address, tcp_table
from ckptorch_criu import backlog
from ckptorch_criu.backlog import Waiting

_SOCKET, _TCP = socket.SOL_SOCKET, socket.IPPROTO_TCP
_OPTIONS = (
    *((_SOCKET, name) for name in (socket.SO_REUSEPORT, socket.SO_KEEPALIVE, socket.SO_LINGER)),
    *((_SOCKET, name) for name in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO, socket.SO_RCVLOWAT)),
    *((_TCP, name) for name in (socket.TCP_NODELAY, socket.TCP_CORK, socket.TCP_USER_TIMEOUT)),
    *((_TCP, name) for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)),
)
_SO_BUF_LOCK = 72
_HAS_SENT_ITS_END = (TcpState.FIN_WAIT1, TcpState.FIN_WAIT2, TcpState.CLOSING, TcpState.LAST_ACK)
_HAS_RECEIVED_ALL = (TcpState.CLOSE_WAIT, TcpState.CLOSING, TcpState.LAST_ACK, TcpState.CLOSE)
_UNACCEPTED = (TcpState.ESTABLISHED, TcpState.CLOSE_WAIT, TcpState.SYN_RECV)
_TIME_WAIT_S = 65.0
_PATIENCE_S = 10.0
_TUNED_SEND_BUFFERS = Path("/proc/sys/net/ipv4/tcp_wmem")


class BytesLostError(EngineError):
    """Bytes were taken out of a connection, and could not be put back."""


class TcpSocket(Struct):
    kind: Literal["unconnected", "listening", "connected", "unaccepted", "reset"]
    is_ipv6: bool
    is_ipv6_only: bool
    address: Address
    options: list[tuple[int, int, bytes]]
    backlog: int = 0
    peer: int | None = None
    """The job's socket at the other end, or the listener that has yet to accept this one."""
    unread: bytes = b""
    has_sent_its_end: bool = False
    waiting: list[Waiting] = []
    """For a listener, if any of the connections that it has yet to accept holds something."""


def save(sockets: Mapping[int, socket.socket]) -> dict[int, TcpSocket]:
    """Describe all the TCP sockets of a frozen job."""
    saved = {key: _describe(each) for key, each in sockets.items()}
    for key, each in saved.items():
        if each.kind == "listening" and (count := _info(sockets[key])[1]):
            each.waiting = _read_backlog(sockets[key], count, sockets)
    ends = {key: pair for key, each in sockets.items() if (pair := _ends(each))}
    by_ends = {pair: key for key, pair in ends.items()}
    listeners = {each.address[1]: key for key, each in saved.items() if each.kind == "listening"}
    is_waiting = any(_info(sockets[key])[1] for key in listeners.values())
    has_loose_ends = any(pair[::-1] not in by_ends for pair in ends.values())
    unowned = [row for row in tcp_table() if not row.inode] if is_waiting or has_loose_ends else []
    read = {each.address[1] for each in saved.values() if each.waiting}
    _check_nothing_is_out_of_reach(unowned, by_ends, listeners.keys() - read)
    unaccepted = {(row.remote, row.local) for row in unowned if row.state in _UNACCEPTED}
    for key, each in saved.items():
        if each.kind != "connected":
            continue
        if key in ends and (peer := by_ends.get(ends[key][::-1])) is not None:
            each.peer, each.unread = peer, _on_its_way(sockets[peer], sockets[key])
        elif _info(sockets[key])[0] in _HAS_RECEIVED_ALL:
            each.unread = _peek(sockets[key])
        elif ends.get(key) in unaccepted and ends[key][1][1] in listeners:
            each.kind, each.peer = "unaccepted", listeners[ends[key][1][1]]
        else:
            each.kind = "reset"
    return saved


def _read_backlog(
    listener: socket.socket, count: int, sockets: Mapping[int, socket.socket]
) -> list[Waiting]:
    clients = {
        ends: key for key, each in sockets.items()
        if (ends := _ends(each)) and not _queued(each, termios.TIOCOUTQ)
    }  # fmt: skip
    if not backlog.is_worth_reading(listener.getsockname()[1], count, tcp_table(), clients):
        return []
    try:
        return backlog.read(listener, count, clients, sockets)
    except OSError as error:
        raise BytesLostError(f"a save broke one of the job's connections: {error}") from error


def _check_nothing_is_out_of_reach(
    unowned: list[TcpRow], ours: Container[backlog.Ends], unread_ports: Container[int]
) -> None:
    """Nobody can read a socket that is not yet accepted, or closed with bytes left to send."""
    for row in unowned:
        is_ours = (row.remote, row.local) in ours
        is_closed_here = row.state == TcpState.CLOSE_WAIT and row.remote[0] == row.local[0]
        if row.state in _UNACCEPTED and row.local[1] in unread_ports:
            if is_closed_here or (is_ours and row.unread):
                raise EngineError(f"the job has yet to accept a connection on port {row.local[1]}")
        elif is_ours and row.state == TcpState.FIN_WAIT1:
            raise EngineError(f"the job has yet to read what port {row.local[1]} sent as it closed")


def _describe(live: socket.socket) -> TcpSocket:
    state, _, most_waiting = _info(live)
    is_ipv6 = live.family == socket.AF_INET6
    poller = select.poll()
    poller.register(live, select.POLLRDHUP)
    events = sum(found for _, found in poller.poll(0))
    saved = TcpSocket(
        "connected",
        is_ipv6,
        is_ipv6 and bool(live.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)),
        live.getsockname()[:2],
        [(level, name, live.getsockopt(level, name, 16)) for level, name in _OPTIONS],
        has_sent_its_end=state in _HAS_SENT_ITS_END,
    )
    if state == TcpState.LISTEN:
        saved.kind, saved.backlog = "listening", most_waiting
    elif state == TcpState.CLOSE and not events & select.POLLRDHUP:
        saved.kind = "unconnected"
        return saved
    elif events & select.POLLERR:
        saved.kind = "reset"
    # Or what is left of this socket after the job's end would keep a restore from its port.
    live.setsockopt(_SOCKET, socket.SO_REUSEADDR, 1)
    return saved


def _info(live: socket.socket) -> tuple[int, int, int]:
    """The state and, for a listener, how many connections wait and how many may."""
    state, waiting, most = struct.unpack("B23xII", live.getsockopt(_TCP, socket.TCP_INFO, 32))
    return state, waiting, most


def _ends(live: socket.socket) -> tuple[Address, Address] | None:
    try:
        return plain_address(live.getsockname()), plain_address(live.getpeername())
    except OSError:
        return None


def _queued(live: socket.socket, request: int) -> int:
    count: int = struct.unpack("i", fcntl.ioctl(live, request, bytes(4)))[0]
    return count


def _peek(receiver: socket.socket) -> bytes:
    size = _queued(receiver, termios.FIONREAD)
    return receiver.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT) if size else b""


def _has_delivered(sender: socket.socket, receiver: socket.socket) -> bool:
    if _queued(sender, termios.TIOCOUTQ):
        receiver.setsockopt(_TCP, socket.TCP_QUICKACK, 1)
    return not _queued(sender, termios.TIOCOUTQ)


def _on_its_way(sender: socket.socket, receiver: socket.socket) -> bytes:
    """All that was sent and not yet read. The connection holds the same bytes afterwards."""
    if wait_until(lambda: _has_delivered(sender, receiver), 0.01):
        return _peek(receiver)
    # A sender's queue cannot be looked into, so the bytes must pass through the receiver.
    if _info(sender)[0] in _HAS_SENT_ITS_END:
        _make_room(receiver, _queued(sender, termios.TIOCOUTQ))
        if wait_until(lambda: _has_delivered(sender, receiver), 1):
            return _peek(receiver)
        raise EngineError(f"the job has yet to read what port {sender.getsockname()[1]} sent")
    try:
        data = _drain(sender, receiver)
        _fill(sender, receiver, data)
    except (OSError, EngineError) as error:
        raise BytesLostError(f"a save broke one of the job's connections: {error}") from error
    return data


def _drain(sender: socket.socket, receiver: socket.socket) -> bytes:
    parts = []

    def is_empty() -> bool:
        while size := _queued(receiver, termios.FIONREAD):
            parts.append(receiver.recv(size, socket.MSG_DONTWAIT))
        return _has_delivered(sender, receiver) and not _queued(receiver, termios.FIONREAD)

    if not wait_until(is_empty, _PATIENCE_S):
        raise EngineError("its bytes do not arrive")
    return b"".join(parts)


def _fill(sender: socket.socket, receiver: socket.socket, data: bytes) -> None:
    """Put `data` into an empty connection that nobody reads.

    What a connection can hold varies a little each time, so what a full one held may not fit again
    at the first try.
    """
    if not (left := _count_unsent(sender, receiver, data)):
        return
    give_up_at = time.monotonic() + _PATIENCE_S
    with _largest_send_buffer(sender):
        while left:
            if time.monotonic() > give_up_at:
                raise EngineError(
                    f"{len(data)} bytes do not fit into a connection. See net.ipv4.tcp_rmem"
                )
            # A larger buffer takes effect only once the receiver has room to announce.
            _make_room(receiver, left)
            _drain(sender, receiver)
            left = _count_unsent(sender, receiver, data)


def _count_unsent(sender: socket.socket, receiver: socket.socket, data: bytes) -> int:
    """Send as much as fits."""
    left, progressed = memoryview(data), time.monotonic()
    while left and time.monotonic() - progressed < 0.05:
        try:
            left = left[sender.send(left, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
            progressed = time.monotonic()
        except BlockingIOError:
            receiver.setsockopt(_TCP, socket.TCP_QUICKACK, 1)
            time.sleep(0.002)
    return len(left)


@contextmanager
def _largest_send_buffer(sender: socket.socket) -> Iterator[None]:
    """Only for a while, or the job would fill that too, and leave no room for the next save."""
    with socket.socket() as probe:
        probe.setsockopt(_SOCKET, socket.SO_SNDBUF, 1 << 29)
        largest = probe.getsockopt(_SOCKET, socket.SO_SNDBUF)
    usual = sender.getsockopt(_SOCKET, socket.SO_SNDBUF)
    with ExitStack() as undo:
        # Setting a size ends the kernel's own tuning, which may go further than a user may.
        if largest > int(_TUNED_SEND_BUFFERS.read_text().split()[-1]):
            with suppress(OSError):  # Before Linux 5.14.
                locks = sender.getsockopt(_SOCKET, _SO_BUF_LOCK)
                undo.callback(sender.setsockopt, _SOCKET, _SO_BUF_LOCK, locks)
            # The kernel doubles what it is given.
            undo.callback(sender.setsockopt, _SOCKET, socket.SO_SNDBUF, usual // 2)
            sender.setsockopt(_SOCKET, socket.SO_SNDBUF, largest // 2)
        yield


def _make_room(receiver: socket.socket, more: int) -> None:
    """Asking to be woken only for much data grows a buffer further than SO_RCVBUF may."""
    with suppress(OSError):  # Before Linux 5.14.
        receiver.setsockopt(_SOCKET, _SO_BUF_LOCK, 0)
    usual = receiver.getsockopt(_SOCKET, socket.SO_RCVLOWAT)
    wanted = receiver.getsockopt(_SOCKET, socket.SO_RCVBUF) + more + (1 << 16)
    for share in (2, 1):  # The buffer becomes once or twice that size, depending on the kernel.
        if receiver.getsockopt(_SOCKET, socket.SO_RCVBUF) < wanted:
            receiver.setsockopt(_SOCKET, socket.SO_RCVLOWAT, wanted // share)
    receiver.setsockopt(_SOCKET, socket.SO_RCVLOWAT, usual)


def restore(saved: Mapping[int, TcpSocket], resources: ExitStack) -> dict[int, socket.socket]:
    made: dict[int, socket.socket] = {}
    # Connections first, because each borrows its listener's port for a moment.
    for key, each in saved.items():
        if key in made or each.kind not in ("connected", "reset"):
            continue
        other = each if each.peer is None else saved[each.peer]
        near, far = _connect(each, other)
        made[key] = resources.enter_context(near)
        if each.peer is not None:
            made[each.peer] = resources.enter_context(far)
            _fill(near, far, other.unread)
            _fill(far, near, each.unread)
            continue
        with far:
            _fill(far, near, each.unread)
            if each.kind == "reset":
                far.setsockopt(_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    for key, each in saved.items():
        if each.kind in ("listening", "unconnected"):
            made[key] = resources.enter_context(_bind(each))
    for key, each in saved.items():
        for waiting in each.waiting:
            client = _new(each if waiting.client is None else saved[waiting.client])
            _reach(resources.enter_context(client), made[key])
            backlog.send(client, waiting.sent)
            if waiting.client is None:
                client.close()
            else:
                made[waiting.client] = client
    for key, each in saved.items():
        if each.kind == "unaccepted" and each.peer is not None and key not in made:
            made[key] = resources.enter_context(_new(each))
            _reach(made[key], made[each.peer])
    for key, each in saved.items():
        for level, name, value in each.options:
            made[key].setsockopt(level, name, value)
        if each.has_sent_its_end and each.kind != "reset":
            made[key].shutdown(socket.SHUT_WR)
    return made


def _new(saved: TcpSocket) -> socket.socket:
    new = socket.socket(socket.AF_INET6 if saved.is_ipv6 else socket.AF_INET)
    new.setsockopt(_SOCKET, socket.SO_REUSEADDR, 1)
    if saved.is_ipv6:
        new.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return new


def _in_family_of(each: socket.socket, host: str, port: int) -> Address:
    return f"::ffff:{host}" if each.family == socket.AF_INET6 and ":" not in host else host, port


def _reach(client: socket.socket, listener: socket.socket) -> None:
    host, port = plain_address(listener.getsockname())
    if host in ("0.0.0.0", "::"):
        host = "::1" if host == "::" and client.family == socket.AF_INET6 else "127.0.0.1"
    client.settimeout(_PATIENCE_S)
    client.connect(_in_family_of(client, host, port))
    client.settimeout(None)


def _connect(near: TcpSocket, far: TcpSocket) -> tuple[socket.socket, socket.socket]:
    """Between their old addresses if this node has those free, and otherwise on loopback."""

    def between(source: Address, target: Address) -> tuple[socket.socket, socket.socket]:
        with _new(far) as listener, ExitStack() as on_failure:
            client = on_failure.enter_context(_new(near))
            listener.bind(_in_family_of(listener, *target))
            listener.listen()
            client.bind(_in_family_of(client, *source))
            _reach(client, listener)
            listener.settimeout(_PATIENCE_S)
            while True:
                accepted, origin = listener.accept()
                if plain_address(origin) == plain_address(client.getsockname()):
                    on_failure.pop_all()
                    return client, accepted
                accepted.close()  # A stranger was quicker.

    if near is not far:
        with suppress(OSError):
            return between(plain_address(near.address), plain_address(far.address))
    return between(("127.0.0.1", 0), ("127.0.0.1", 0))


def _bind(saved: TcpSocket) -> socket.socket:
    new, (host, port) = _new(saved), saved.address
    if saved.is_ipv6_only:
        new.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    for level, name, value in saved.options:
        new.setsockopt(level, name, value)

    def is_bound() -> bool:
        nonlocal host
        try:
            new.bind((host, port))
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EINVAL, errno.ENODEV) and host:
                host = ""  # It was an address of the old node, so take all of this one's.
                return is_bound()
            # A connection that ended less than a minute ago holds its port, but has no owner.
            if any(row.local[1] == port and row.state == TcpState.LISTEN for row in tcp_table()):
                raise
            return False
        return True

    try:
        if port and not wait_until(is_bound, _TIME_WAIT_S, longest_nap=1):
            raise OSError(errno.EADDRINUSE, "Address already in use")
        if saved.kind == "listening":
            new.listen(saved.backlog)
    except OSError as error:
        new.close()
        raise UnfitNodeError(
            f"The job listens on TCP port {port}, which it cannot have on this node: "
            f"{error.strerror}. Free the port, or use another node."
        ) from error
    return new
