"""The switch: a process beside each part of a group, which carries frames to the other parts.

It knows nothing of the connections that the frames belong to, and is in no checkpoint. `Switch` in
control.py runs it.
"""

import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ckptorch.network import frames, interface
from ckptorch.network.frames import Address
from ckptorch.network.gateway import Gateway, on_a_thread, relay_name_server
from ckptorch.network.tunnel import HANDSHAKE_S, Tunnel, tls_context
from ckptorch.sandbox import init, linux

_MOST_HANDSHAKES = 16
_PRIVATE = interface.SUBNET.network_address.packed[: interface.SUBNET.prefixlen // 8]

Frame = tuple[bool, bytes]
"""Whether it is on its way to the members of this part, and its bytes."""


class _Switch:
    """It holds all frames until the first `release`."""

    def __init__(self, wire: socket.socket, key: str, launch: bytes, listen_on: str) -> None:
        self._gateway = Gateway()
        self._wire = wire
        self._launch = launch
        self._client = tls_context(key, is_server=False)
        self._server = tls_context(key, is_server=True)
        self._listener = socket.create_server((listen_on, 0), backlog=socket.SOMAXCONN)
        self._peers: dict[bytes, Address] = {}
        self._tunnels: dict[bytes, Tunnel] = {}
        # Sending may wait for a peer that is sending too, so it must never hold up receiving.
        self._inward_lock, self._outward_lock = threading.Lock(), threading.Lock()
        self._held: list[Frame] | None = []
        _must_go_on(self._accept)
        _must_go_on(self._read_wire, wire, self._pass_outward)
        _must_go_on(self._read_wire, self._gateway.wire, self._pass_inward)

    # What the supervisor calls

    def port(self) -> int:
        port: int = self._listener.getsockname()[1]
        return port

    def connect(self, peers: dict[str, Address]) -> tuple[str, str] | None:
        """`peers` has each other part's switch, by that part's address on the private network.

        Returns the first such address that cannot be reached, and why.
        """
        self._peers = {socket.inet_aton(address): peer for address, peer in peers.items()}
        pool = ThreadPoolExecutor(_MOST_HANDSHAKES)
        tries = {address: pool.submit(self._open_tunnel, peer) for address, peer in peers.items()}
        try:
            for address, attempt in tries.items():
                self._tunnels[socket.inet_aton(address)] = attempt.result()
        except OSError as error:
            return address, f"{error} (port {peers[address][1]})"
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return None

    def hold(self) -> None:
        with self._outward_lock, self._inward_lock:
            self._held = self._held or []

    def held(self) -> list[Frame]:
        return list(self._held or ())

    def is_delivering(self) -> bool:
        return self._gateway.is_delivering()

    def release(self, earlier: list[Frame]) -> None:
        with self._outward_lock, self._inward_lock:
            held, self._held = [*earlier, *(self._held or ())], None
        for is_inward, frame in held:
            (self._pass_inward if is_inward else self._pass_outward)(frame)

    # Frames. One that cannot be passed on is dropped, and the members' TCP sends it again.

    def _read_wire(self, wire: socket.socket, pass_on: Callable[[bytes], None]) -> None:
        buffer = memoryview(bytearray(frames.LONGEST))
        while True:
            pass_on(bytes(buffer[: wire.recv_into(buffer)]))

    def _pass_inward(self, frame: bytes) -> None:
        with self._inward_lock, suppress(OSError):
            if self._held is None:
                self._wire.send(frame)
            else:
                self._held.append((True, frame))

    def _pass_outward(self, frame: bytes) -> None:
        destination = frame[frames.DESTINATION]
        with self._outward_lock, suppress(OSError):
            if self._held is not None:
                self._held.append((False, frame))
            elif destination in self._peers:
                tunnel = self._tunnels.pop(destination, None)
                tunnel = tunnel or self._open_tunnel(self._peers[destination])
                tunnel.send(frame)
                self._tunnels[destination] = tunnel  # Unless it has broken.
            elif not destination.startswith(_PRIVATE):
                self._gateway.take(frame)

    # Tunnels. Each carries frames one way, from the switch that opened it.

    def _open_tunnel(self, peer: Address) -> Tunnel:
        return Tunnel(socket.create_connection(peer, HANDSHAKE_S), self._client, self._launch)

    def _accept(self) -> None:
        while True:
            with suppress(OSError, RuntimeError):  # Too many strangers are connected just now.
                on_a_thread(self._read_tunnel, self._listener.accept()[0])

    def _read_tunnel(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            tunnel = Tunnel(connection, self._server, self._launch)
            while True:
                self._pass_inward(tunnel.receive())


def _must_go_on(work: Callable[..., None], *arguments: object) -> None:
    """Without one of these threads the job would hang. The supervisor notices an exit."""

    def run() -> None:
        try:
            work(*arguments)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    on_a_thread(run)


def main() -> None:
    """Its arguments are descriptors: the supervisor's channel, the wire, and any name servers."""
    linux.die_with_parent()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # A scheduler sends these to every process.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    channel, wire, *name_servers = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
    switch = None
    with suppress(EOFError, ConnectionError):
        while True:
            (operation, arguments), _ = init.receive(channel)
            try:
                if switch:
                    result = getattr(switch, operation)(*arguments)
                else:
                    switch, result = _Switch(wire, *arguments), None
                    for each in name_servers:
                        on_a_thread(relay_name_server, each)
            except OSError as error:
                init.send(channel, (str(error), None))
            else:
                init.send(channel, (None, result))
    os._exit(0)
