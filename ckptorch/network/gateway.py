"""Lets the members reach other machines, over TCP and UDP.

A network namespace of the gateway's own answers to every outside address, so the kernel does all
the work of those protocols. The gateway passes the bytes on through ordinary sockets of this node.
"""

import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from ckptorch.network import frames, interface
from ckptorch.network.frames import Address, Flow
from ckptorch.sandbox import linux

_HANDSHAKE_S = 60.0
_DATAGRAMS_IDLE_S = 60
_LONGEST_READ = 1 << 16


def on_a_thread(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Gateway:
    """Make it before any thread is started. Its replies to the members come out of `wire`."""

    def __init__(self) -> None:
        if os.geteuid():
            linux.unshare(linux.CLONE_NEWUSER)
        # A network namespace belongs to a thread. All others stay on the node's own network.
        self._inside = ThreadPoolExecutor(1)
        self._inside.submit(linux.unshare, linux.CLONE_NEWNET).result()
        interface.plug_in_gateway(self._socket_inside)
        self.wire = interface.open_wire(self._socket_inside)
        self._datagram_flows: set[Flow] = set()
        self._handshakes: dict[Flow, SimpleQueue[socket.socket | None]] = {}
        """Each is given the accepted connection, or None if the member gives up."""
        self._listeners: dict[Address, socket.socket] = {}
        self._sending: set[socket.socket] = set()
        """The members' connections that have not yet been read to their end."""
        self._lock = threading.Lock()

    def take(self, frame: bytes) -> None:
        """A member has sent this to an outside address."""
        match frames.flow_of(frame):
            case Flow(socket.IPPROTO_UDP) as flow, _ if flow not in self._datagram_flows:
                with suppress(OSError):  # With no socket there, the kernel refuses the datagram.
                    self._open_datagrams(flow)
            case flow, flags if flags & frames.SYN:
                with self._lock:
                    if flow not in self._handshakes:  # Otherwise it is being seen to.
                        self._handshakes[flow] = SimpleQueue()
                        on_a_thread(self._carry_connection, flow, frame)
                return
            case flow, flags if flags & frames.RESET:
                if waiting := self._handshakes.get(flow):
                    waiting.put(None)
        self.wire.send(frame)

    def is_delivering(self) -> bool:
        """Whether a member has closed a connection whose bytes have not all been passed on."""
        poller = select.poll()
        with self._lock:
            for near in self._sending:
                poller.register(near, select.POLLRDHUP)
            return bool(self._handshakes or poller.poll(0))

    def _socket_inside(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        return self._inside.submit(socket.socket, family, kind, protocol).result()

    def _stand_in_for(self, server: Address, kind: int) -> socket.socket:
        near = self._socket_inside(socket.AF_INET, kind)
        near.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        near.bind(server)
        return near

    def _carry_connection(self, flow: Flow, first: bytes) -> None:
        with suppress(OSError, Empty), ExitStack() as resources:
            try:
                far = resources.enter_context(socket.socket())
                near = self._shake_hands(flow, first, far)
            finally:
                self._end_handshake(flow)
            if not near:
                return
            resources.enter_context(near)
            replies = threading.Thread(target=_copy_stream, args=(far, near), daemon=True)
            replies.start()
            _reset_when_closed(far, True)  # If this process is killed, no upload is to seem whole.
            _copy_stream(near, far)
            _reset_when_closed(far, False)
            with self._lock:
                self._sending.remove(near)
            replies.join()

    def _shake_hands(self, flow: Flow, first: bytes, far: socket.socket) -> socket.socket | None:
        """The member gets its answer only once the real server has given one."""
        if far.connect_ex(flow.server):
            self.wire.send(first)  # Nobody listens for it, so the kernel refuses it too.
            return None
        with self._lock:
            if flow.server not in self._listeners:
                listener = self._stand_in_for(flow.server, socket.SOCK_STREAM)
                listener.listen(socket.SOMAXCONN)
                self._listeners[flow.server] = listener
                on_a_thread(self._accept, listener, flow.server)
        self.wire.send(first)
        if near := self._handshakes[flow].get(timeout=_HANDSHAKE_S):
            with self._lock:
                self._sending.add(near)
        return near

    def _end_handshake(self, flow: Flow) -> None:
        with self._lock:
            del self._handshakes[flow]
            is_needed = any(other.server == flow.server for other in self._handshakes)
            if not is_needed and (listener := self._listeners.pop(flow.server, None)):
                listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket, server: Address) -> None:
        with listener, suppress(OSError):  # Until it is shut down.
            while True:
                near, client = listener.accept()
                if waiting := self._handshakes.get(Flow(socket.IPPROTO_TCP, client, server)):
                    waiting.put(near)
                else:  # The real server has refused it.
                    _reset_when_closed(near, True)
                    near.close()

    def _open_datagrams(self, flow: Flow) -> None:
        with ExitStack() as resources:
            far = resources.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            far.connect(flow.server)
            near = resources.enter_context(self._stand_in_for(flow.server, socket.SOCK_DGRAM))
            near.connect(flow.client)
            self._datagram_flows.add(flow)
            resources.callback(self._datagram_flows.discard, flow)
            on_a_thread(_copy_datagrams, near, far, resources.pop_all())


def relay_name_server(near: socket.socket) -> None:
    """`near` has, on the members' loopback, the address of a name server on this node's own."""

    def ask(question: bytes, client: Address) -> None:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as far:
            far.settimeout(_DATAGRAMS_IDLE_S)
            far.connect(near.getsockname())
            far.send(question)
            near.sendto(far.recv(_LONGEST_READ), client)

    while True:
        on_a_thread(ask, *near.recvfrom(_LONGEST_READ))


def _reset_when_closed(connection: socket.socket, resets: bool) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def _copy_stream(source: socket.socket, target: socket.socket) -> None:
    try:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_LONGEST_READ):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        # A reset must not pass for an orderly end, or a download that broke off would seem whole.
        for each in (source, target):
            linux.reset_connection(each)


def _copy_datagrams(near: socket.socket, far: socket.socket, resources: ExitStack) -> None:
    ends = {near.fileno(): (near, far), far.fileno(): (far, near)}
    poller = select.poll()
    for descriptor in ends:
        poller.register(descriptor, select.POLLIN)
    with resources, suppress(OSError):
        while ready := poller.poll(1000 * _DATAGRAMS_IDLE_S):
            for descriptor, _ in ready:
                source, target = ends[descriptor]
                target.send(source.recv(_LONGEST_READ))
