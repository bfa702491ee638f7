"""Both ends of the link between a group's supervisor and that of one part, with its heartbeat.

The link is the part's standard input and output, which the scheduler carries between the nodes.
A scheduler takes minutes to notice a lost node, so the heartbeat does. A part that hears nothing
stops its members and then kills them, before the group gives it up and restores it elsewhere.

Silence is counted in beats and not in seconds, so that a suspended job loses no node.
"""

import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from ckptorch.base.durable import open_private
from ckptorch.group import messages as m

T = TypeVar("T")

BEAT_S = 1.0
_HOLD_AFTER_S = 5.0
_EXIT_AFTER_BEATS = 8
LOST_AFTER_BEATS = 10
_BEATS_TO_START = 120
_BEATS_WITHOUT_STORAGE = 120
_EXIT_S = 20.0


class _Link:
    def __init__(self, output: IO[bytes]) -> None:
        self._output = output
        self._lock = threading.Lock()

    def send(self, message: m.Order | m.Reply) -> None:
        # If the other side is gone, the heartbeat says so.
        with self._lock, suppress(OSError, ValueError):
            self._output.write(msgspec.json.encode(message) + b"\n")
            self._output.flush()


def _messages(lines: IO[bytes], kind: Any) -> Iterator[Any]:
    for line in lines:
        with suppress(msgspec.DecodeError):  # A site's prolog may print lines of its own.
            yield msgspec.json.decode(line, type=kind)


class LinkToPart(_Link):
    """Starts the part's supervisor. `wake` is called, on another thread, whenever there is news."""

    def __init__(
        self, argv: Sequence[str], log: Path, ping: Callable[[], m.Ping], wake: Callable[[], None]
    ) -> None:
        with open(log, "ab", opener=open_private) as errors:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd="/",
                start_new_session=True,
            )
        assert self._process.stdin
        super().__init__(self._process.stdin)
        self.is_lost = False
        """It has been silent for so long that its members have stopped for good."""
        self._ping, self._wake = ping, wake
        self._replies: queue.SimpleQueue[m.Reply] = queue.SimpleQueue()
        self._answered = threading.Event()
        self._has_storage = True
        for work in (self._read, self._beat):
            threading.Thread(target=work, daemon=True).start()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def replies(self) -> list[m.Reply]:
        """Those that have come since the last call."""
        return [self._replies.get() for _ in range(self._replies.qsize())]

    def hang_up(self) -> None:
        self.send(m.Exit())
        with self._lock, suppress(OSError):
            self._output.close()

    def close(self) -> None:
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.is_lost else _EXIT_S)
        self._process.kill()
        self._process.wait()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for reply in _messages(lines, m.Reply):
                if isinstance(reply, m.Pong):
                    self._has_storage = reply.has_storage
                    self._answered.set()
                else:
                    self._replies.put(reply)
                    self._wake()

    def _beat(self) -> None:
        """Each ping waits for the last one's answer, so a part that cannot answer gets no more."""
        beats_left, without_storage = _BEATS_TO_START, 0
        while beats_left:
            self._answered.clear()
            ping = self._ping()
            # A node that alone cannot reach the storage would hold all others up for good.
            without_storage = without_storage + 1 if ping.may_run and not self._has_storage else 0
            if without_storage < _BEATS_WITHOUT_STORAGE:
                self.send(ping)
            while beats_left and not self._answered.wait(BEAT_S):
                has_exited = self.exit_status is not None
                beats_left = (min(beats_left, LOST_AFTER_BEATS) if has_exited else beats_left) - 1
            if beats_left:
                beats_left = LOST_AFTER_BEATS
                time.sleep(BEAT_S)
        self.is_lost = True
        self._wake()


class LinkToGroup(_Link):
    """Takes over standard input and output.

    When the link ends, `on_end` has to end this process, and is told whether that was an order.
    """

    def __init__(self, on_end: Callable[[bool], None]) -> None:
        super().__init__(open(os.dup(1), "wb"))  # noqa: SIM115
        os.dup2(2, 1)
        self.is_told_to_stop = False
        """Since the last `Launch`."""
        self.is_out_of_time = False
        self.has_storage: Callable[[], bool] = lambda: True
        self.on_order: Callable[[], None] = lambda: None
        """Both are called on another thread."""
        self._on_end = on_end
        self._orders: queue.SimpleQueue[m.Order] = queue.SimpleQueue()
        self._may_run_until = 0.0
        self._silent_beats = 0
        for work in (self._read, self._count_beats):
            threading.Thread(target=work, daemon=True).start()

    def may_run(self) -> bool:
        return time.monotonic() < self._may_run_until

    def next_order(self, *, wait: bool = True) -> m.Order | None:
        return self._orders.get() if wait or not self._orders.empty() else None

    def wait_for(self, *kinds: type[T]) -> T | None:
        """The next order of these kinds, or None if the part is to stop instead."""
        while not self.is_told_to_stop:
            if isinstance(order := self.next_order(), kinds):
                return order
        return None

    def _read(self) -> None:
        # Not sys.stdin, whose lock this thread would hold while Python exits.
        with suppress(OSError), open(0, "rb", closefd=False) as lines:
            for order in _messages(lines, m.Order):
                if isinstance(order, m.Ping):
                    self._silent_beats, self.is_out_of_time = 0, order.is_out_of_time
                    self._may_run_until = time.monotonic() + _HOLD_AFTER_S * order.may_run
                    self.send(m.Pong(self.has_storage()))
                    continue
                if isinstance(order, m.Exit):
                    self._on_end(True)
                self.is_told_to_stop = isinstance(order, m.Stop)
                self._orders.put(order)
                self.on_order()
        self._on_end(False)

    def _count_beats(self) -> None:
        while self._silent_beats < _EXIT_AFTER_BEATS:
            time.sleep(BEAT_S)
            self._silent_beats += 1
        self._on_end(False)
