"""Keeps one part of a group in step with the others as it is launched, frozen and thawed."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse

from ckptorch.errors import EngineError, UnfitNodeError
from ckptorch.group import messages as m
from ckptorch.group.link import LinkToGroup
from ckptorch.network import key
from ckptorch.network.control import Switch
from ckptorch.network.interface import address_of
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime import private_network
from ckptorch.runtime.processes import JobProcesses, Peers
from ckptorch.runtime.scratch import Layout, scratch_path

_STOPPED = "its group was stopped"


def _remove_if_empty(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


@contextmanager
def _blaming_the_node() -> Iterator[None]:
    """An `EngineError` would count against the checkpoint."""
    try:
        yield
    except EngineError as error:
        raise UnfitNodeError(
            f"It cannot join the job's private network: {error}. If no node can, set "
            "`engine: signal` and let the ranks save themselves."
        ) from error


class OtherParts(Peers):
    def __init__(
        self, job: JobDirectory, processes: JobProcesses, link: LinkToGroup, launch: m.Launch
    ) -> None:
        key_file = worker_layout.whole_directory(job.path) / key.FILE
        key_file.open().close()  # An error of the storage is not to be taken for the node's.
        with _blaming_the_node():
            self.switch = Switch(
                processes.container, key_file, launch.token, is_local=launch.is_local
            )
        self.has_met = False
        self._container = processes.container
        self._address = address_of(worker_layout.part_number(job.spec))
        self._frames = Layout(scratch_path(job)).members / "frames.json"
        self._link, self._launch = link, launch

    def before_launch(self, not_empty: Sequence[str]) -> None:
        """No member may run before all have their files back, since it might read another's."""
        while True:
            self._link.send(m.Ready(socket.gethostname(), self.switch.port, len(not_empty)))
            order = self._link.wait_for(m.Connect, m.RemoveDirectories)
            if isinstance(order, m.Connect):
                break
            if not order:
                raise EngineError(_STOPPED)
            not_empty = list(filterfalse(_remove_if_empty, not_empty))
        self.has_met = True
        here = order.switches.pop(self._address)[0]
        peers = {
            address: ("127.0.0.1" if node == here else node, port)
            for address, (node, port) in order.switches.items()
        }
        with _blaming_the_node():
            unreachable = self.switch.connect(peers)
        if unreachable:
            self._link.send(m.Unreachable(*unreachable))
            self._link.wait_for()  # If its switch ended now, the others would blame this node.
            raise EngineError(_STOPPED)
        if self._launch.number:
            self.switch.restore_frames(self._frames)

    def before_freeze(self) -> None:
        self.switch.hold()

    def after_freeze(self) -> None:
        private_network.check_is_settled(self._container)
        self.switch.save_frames(self._frames)

    def on_running(self) -> None:
        self.switch.release()

    def is_delivering(self) -> bool:
        """In this order, which is the way that the bytes take."""
        return private_network.is_sending_outside(self._container) or self.switch.is_delivering()
