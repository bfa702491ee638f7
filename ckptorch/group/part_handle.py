"""The whole job's handle on one part of a group: its orders, its replies and its journal."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ckptorch.base.processes import describe_status, log_tail, python_command
from ckptorch.group import messages as m
from ckptorch.group.link import BEAT_S, LOST_AFTER_BEATS, LinkToPart
from ckptorch.group.member import Command, Member, own_spec
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory

T = TypeVar("T")

_SUPERVISOR = "ckptorch.group.part"
_REPEATED_REPLIES: dict[type, tuple[type, ...]] = {
    m.RemoveDirectories: (m.Ready,),
    m.Save: (m.Captured, m.Stored),
}


class PartHandle(Member):
    def __init__(
        self, whole: JobDirectory, name: str, ping: Callable[[], m.Ping], wake: Callable[[], None]
    ) -> None:
        super().__init__(whole, name, own_spec(whole, name))
        self._ping, self._wake = ping, wake
        self._link: LinkToPart | None = None
        self._replies: dict[type, m.Reply] = {}
        self._number = 0
        self.is_dismissed = False
        """Its supervisor has been told to exit."""

    @property
    def title(self) -> str:
        return f"Node {self.node}"

    @property
    def is_lost(self) -> bool:
        return self._link is not None and self._link.is_lost

    @property
    def has_exited(self) -> bool:
        """Its supervisor, or what runs that on its node. The members may yet live a moment."""
        return self._link is not None and self._link.exit_status is not None

    def launch_on(self, node: str, step: Sequence[str], order: m.Launch) -> None:
        """A supervisor that is on this node already stays."""
        if node != self.node or not self._link or self.is_lost or self.is_dismissed:
            self.close()
            argv = [*step, *python_command(_SUPERVISOR, self.job.path, node)]
            self._link = LinkToPart(argv, self.job.log, self._ping, self._wake)
        self.journal.catch_up()  # What a lost supervisor wrote last is no news of this launch.
        self.node, self.events, self.is_running = node, [], True
        self._replies, self._told, self._number = {}, set(), order.number
        self.is_dismissed = False
        self.send(order)

    def send(self, order: m.Order) -> None:
        for kind in _REPEATED_REPLIES.get(type(order), ()):
            self._replies.pop(kind, None)
        if self._link and self.is_running and not self._told:
            self._link.send(order)

    def tell(self, command: Command) -> None:
        """A part saves only with the others, so each command just ends its processes."""
        self.send(m.Stop())
        self._told.add(command)

    def reply(self, kind: type[T]) -> T | None:
        """The last of this kind since the launch, as of the last `look`."""
        found = self._replies.get(kind)
        return found if isinstance(found, kind) else None

    def look(self) -> list[e.Event]:
        for reply in self._link.replies() if self._link else ():
            self._replies[type(reply)] = reply
            self._quiet_since = time.monotonic()  # So that its journal is read now.
        return [event for event in super().look() if not self._is_about_other_checkpoint(event)]

    def why_ended(self) -> str:
        if self.ended:
            return self.ended.reason or "it was stopped"
        if self.is_dismissed:
            return f"it did not stop when told to, and last said: {log_tail(self.job.log, 1)}"
        if self._link and self._link.exit_status is not None:
            how = describe_status(self._link.exit_status)
            return f"its supervisor {how}, and last said: {log_tail(self.job.log, 1)}"
        if self.is_lost:
            return f"it has not answered for {LOST_AFTER_BEATS * BEAT_S:.0f} s"
        return log_tail(self.job.log, 1)

    def attribute(self, setback: e.Setback) -> e.Setback:
        return replace(setback, number=None, host=self.node)  # It names the worker, if any.

    def dismiss(self) -> None:
        self.is_dismissed = True
        if self._link:
            self._link.hang_up()

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _is_about_other_checkpoint(self, event: e.Event) -> bool:
        is_damage = isinstance(event, e.Setback) and event.kind == "damage"
        return is_damage and getattr(event, "number", None) not in (None, self._number)

    def _is_busy(self) -> bool:
        return not self.is_lost and self.reply(m.Idle) is None
