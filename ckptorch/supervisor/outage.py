"""Waits for storage that fails. On NFS and Lustre, errors such as ESTALE and EIO usually pass."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from ckptorch.record.journal import NO_ROOM, log

T = TypeVar("T")

LONGEST_IDLE_S = 120.0
"""How long an allocation waits while its job is not running. Another node may fare better."""

# Even an allocation that has to end waits this long, so that a short fault loses no record.
_SHORTEST_WAIT_S = 10.0
_FIRST_NAP_S, _LONGEST_NAP_S = 0.1, 2.0


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        place = f" ({error.filename})" if error.filename else ""
        return f"The disk or quota is full{place}. Free some space, or set checkpoint.dir."
    return str(error)


class Outage:
    """`must_end` is asked before each new try. It says whether time is up, and may raise."""

    def __init__(self, must_end: Callable[[], bool] = lambda: False) -> None:
        self._must_end = must_end
        self._failing_since = math.inf
        self._reported = ""

    def wait_out(self, action: Callable[[], T], limit_s: float = math.inf) -> T:
        """Repeat `action` while it raises `OSError`. When the wait is over, that is raised."""
        first_failure, nap_s = math.inf, _FIRST_NAP_S
        while True:
            try:
                result = action()
            except OSError as error:
                self.report(error)
                now = time.monotonic()
                first_failure = min(first_failure, now)
                # Shared, so that several writes in a row do not each hold up the last save.
                self._failing_since = min(self._failing_since, now)
                failing_s = now - min(first_failure, self._failing_since)
                time.sleep(nap_s)
                nap_s = min(2 * nap_s, _LONGEST_NAP_S)
                if (self._must_end() and failing_s > _SHORTEST_WAIT_S) or failing_s > limit_s:
                    raise
            else:
                self._failing_since = math.inf
                return result

    def report(self, error: OSError) -> None:
        """Only in the log, since the journal may be what fails."""
        if (cause := error.strerror or str(error)) != self._reported:
            self._reported = cause
            log.warning("waiting for storage: %s", explain(error))
