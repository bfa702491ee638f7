"""Runs the switch of one part, and saves the frames that it holds with the part's checkpoints."""

import re
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.base.processes import describe_status, python_command
from ckptorch.errors import EngineError
from ckptorch.network import interface
from ckptorch.network.frames import Address
from ckptorch.sandbox import init
from ckptorch.sandbox.container import Container

FORMAT = 1
_SWITCH = "ckptorch.network.switch"
_LOOPBACK_NAME_SERVER = re.compile(rb"(?m)^nameserver\s+(127[.\d]+)")
_DNS_PORT = 53


class _Held(Struct):
    frames: list[tuple[bool, bytes]]


class Switch:
    """No frame passes in either direction until `release`, or after `hold`."""

    def __init__(self, container: Container, key: Path, launch: str, *, is_local: bool) -> None:
        """If all parts run on this node, it `is_local`, and listens only on loopback."""
        self._channel, theirs = socket.socketpair()
        with ExitStack() as passed_on:
            ends = theirs, interface.open_wire(container.new_socket), *_name_servers(container)
            descriptors = [passed_on.enter_context(each).fileno() for each in ends]
            self._process = subprocess.Popen(
                python_command(_SWITCH, *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._saved: list[tuple[bool, bytes]] = []
        try:
            self._call("start", str(key), launch.encode(), "127.0.0.1" if is_local else "")
            self.port: int = self._call("port")
        except EngineError:
            self.close()
            raise

    def connect(self, peers: Mapping[str, Address]) -> tuple[str, str] | None:
        """Returns the key of the first peer that cannot be reached, and why."""
        unreachable: tuple[str, str] | None = self._call("connect", dict(peers))
        return unreachable

    def hold(self) -> None:
        self._call("hold")

    def release(self) -> None:
        saved, self._saved = self._saved, []
        self._call("release", saved)

    def save_frames(self, path: Path) -> None:
        """TCP would send them again by itself, but seconds after a restore."""
        path.write_bytes(durable.encode(_Held(self._call("held")), FORMAT))

    def restore_frames(self, path: Path) -> None:
        self._saved = durable.decode(path.read_bytes(), _Held, FORMAT, path).frames

    def is_delivering(self) -> bool:
        """Whether it has bytes for another machine, of a connection that a member has closed."""
        return bool(self._call("is_delivering"))

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            raise EngineError(f"the switch of its private network {describe_status(status)}")

    def kill(self) -> None:
        """Any thread may."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._channel.close()

    def _call(self, operation: str, *arguments: object) -> Any:
        try:
            init.send(self._channel, (operation, arguments))
            (error, result), _ = init.receive(self._channel)
        except (EOFError, OSError) as lost:
            raise EngineError("the switch of its private network was killed") from lost
        if error:
            raise EngineError(error)
        return result


def _name_servers(container: Container) -> Iterator[socket.socket]:
    """One such as systemd-resolved listens on the node's loopback, which the members cannot see."""
    with suppress(FileNotFoundError):
        for address in {*_LOOPBACK_NAME_SERVER.findall(Path("/etc/resolv.conf").read_bytes())}:
            stand_in = container.new_socket(socket.AF_INET, socket.SOCK_DGRAM, 0)
            stand_in.bind((address, _DNS_PORT))
            yield stand_in
