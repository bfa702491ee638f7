"""What schedulers say about jobs, remembered so that watching does not flood them."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptorch.errors import CkptorchError
from ckptorch.sdk import registry
from ckptorch.sdk.scheduler import QueueState

_LONGEST_BETWEEN_QUERIES_S = 30.0


@dataclass(frozen=True)
class Reply:
    ids: frozenset[str]
    """Those that the reply speaks for: one of these that is not `found` has left the queue."""
    found: Mapping[str, QueueState]
    error: str | None = None


class Queues:
    """Asks each scheduler once, then again after a second, and less and less often."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._replies: dict[str, tuple[float, Reply]] = {}

    def ask(self, scheduler: str, ids: Collection[str]) -> Reply:
        now = time.monotonic()
        if scheduler not in self._replies or now >= self._replies[scheduler][0]:
            try:
                reply = Reply(frozenset(ids), registry.scheduler(scheduler).query(ids))
            except CkptorchError as error:
                reply = Reply(frozenset(), {}, str(error))
            patience = min(1 + (now - self._began) / 10, _LONGEST_BETWEEN_QUERIES_S)
            self._replies[scheduler] = (time.monotonic() + patience, reply)
        return self._replies[scheduler][1]
