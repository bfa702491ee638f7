"""The job's lease on the submit host, held from the node. `ckptorch.record.lease` has the rules."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import PurePath

from ckptorch.base import durable
from ckptorch.base.processes import Identity
from ckptorch.errors import DamagedError
from ckptorch.record import lease
from ckptorch_htcondor.chirp import Chirp


class RemoteLease:
    def __init__(self, chirp: Chirp, directory: PurePath) -> None:
        self._chirp = chirp
        self._directory = directory / "lease"
        self._me = durable.encode(lease.Owner(Identity.of(os.getpid()), "allocation"), lease.FORMAT)
        self._number = 0
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def take(self, is_wanted: Callable[[], bool]) -> bool:
        """`is_wanted` says whether the ticket is still the job's newest.

        An allocation with that same ticket need not be waited for. HTCondor runs one shadow for a
        job at a time, and without its shadow a node can write nothing here.
        """
        while True:
            newest = self._newest()
            self._wait_for_control(newest)
            if not is_wanted():
                return False
            self._number = newest + 1
            claim = self._directory / f"claim-{os.urandom(6).hex()}"
            self._chirp.write(claim, [self._me], "wc", sync=False)
            try:
                self._chirp.call("link", claim, self._path)
            except FileExistsError:
                continue
            finally:
                self._chirp.call("unlink", claim)
            if self._newest() == self._number:
                with suppress(FileNotFoundError):
                    self._chirp.call("unlink", self._directory / str(newest))
                self._heart.start()
                return True

    def check(self) -> None:
        with suppress(FileNotFoundError):
            if self._newest() == self._number:
                return
        raise lease.LeaseLostError("The job was removed, or another process has taken it over.")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            self._chirp.call("truncate", self._path, 0)

    @property
    def _path(self) -> PurePath:
        return self._directory / str(self._number)

    def _newest(self) -> int:
        return max(map(int, filter(str.isdigit, self._chirp.names(self._directory))), default=0)

    def _wait_for_control(self, number: int) -> None:
        """Such as the `ckptorch submit` that has yet to record this job's id."""
        path, end = self._directory / str(number), time.monotonic() + 2 * lease.STALE_S
        with suppress(FileNotFoundError, DamagedError):
            while time.monotonic() < end:
                data = b"".join(self._chirp.read(path))
                if durable.decode(data, lease.Owner, lease.FORMAT, path).role != "control":
                    return
                time.sleep(0.5)

    def _beat(self) -> None:
        with closing(Chirp()) as chirp:
            while not self._released.wait(lease.HEARTBEAT_S):
                with suppress(OSError):  # A write bears the submit host's time, not this node's.
                    chirp.write(self._path, [self._me], "w", sync=False)
