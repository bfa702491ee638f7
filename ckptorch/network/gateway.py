"""Lets the members reach other machines, over TCP and UDP.

A network namespace of the gateway's own answers to every outside address, so the kernel does all
the work of those protocols. The gateway passes the bytes on through ordinary sockets of this node.
"""

import os
import select
import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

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
        self._flows: set[Flow] = set()
        self._turns = defaultdict[Address, threading.Lock](threading.Lock)

    def take(self, frame: bytes) -> None:
        """A member has sent this to an outside address."""
        flow = frames.flow_begun_by(frame)
        if flow and flow.protocol == socket.IPPROTO_TCP:
            if flow not in self._flows:  # Otherwise the member repeats what is being seen to.
                self._flows.add(flow)
                on_a_thread(self._carry_connection, flow, frame)
            return
        if flow and flow not in self._flows:
            with suppress(OSError):  # With no socket there, the kernel refuses the datagram.
                self._open_datagrams(flow)
        self.wire.send(frame)

    def _socket_inside(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        return self._inside.submit(socket.socket, family, kind, protocol).result()

    def _stand_in_for(self, server: Address, kind: int, resources: ExitStack) -> socket.socket:
        near = resources.enter_context(self._socket_inside(socket.AF_INET, kind))
        near.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        near.bind(server)
        return near

    def _carry_connection(self, flow: Flow, first: bytes) -> None:
        """The member gets its answer only once the real server has given one."""
        with suppress(OSError), ExitStack() as resources:
            with ExitStack() as handshake:
                handshake.callback(self._flows.discard, flow)
                far = resources.enter_context(socket.socket())
                is_refused = far.connect_ex(flow.server)
                handshake.enter_context(self._turns[flow.server])
                if is_refused:
                    self.wire.send(first)  # Nobody listens, so the kernel refuses it too.
                    return
                listener = self._stand_in_for(flow.server, socket.SOCK_STREAM, handshake)
                listener.listen()
                listener.settimeout(_HANDSHAKE_S)
                self.wire.send(first)
                near, client = listener.accept()
                while client != flow.client:  # It has come too late for its own turn.
                    near.close()
                    near, client = listener.accept()
            resources.enter_context(near)
            replies = threading.Thread(target=_copy_stream, args=(far, near), daemon=True)
            replies.start()
            _copy_stream(near, far)
            replies.join()

    def _open_datagrams(self, flow: Flow) -> None:
        with ExitStack() as resources:
            far = resources.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            far.connect(flow.server)
            near = self._stand_in_for(flow.server, socket.SOCK_DGRAM, resources)
            near.connect(flow.client)
            self._flows.add(flow)
            resources.callback(self._flows.discard, flow)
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
