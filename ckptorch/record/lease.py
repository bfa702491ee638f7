"""One owner at a time for each job, across hosts, without file locks.

Owners are numbered. To take over, link the next number's file into place, which is atomic on NFS
too. The highest number owns the job until it empties its file, dies, or stops touching it.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.base.processes import Identity
from ckptorch.errors import CkptorchError, DamagedError, OwnedError

FORMAT = 1
HEARTBEAT_S = 5.0
STALE_S = 60.0

Role = Literal["allocation", "control"]

# Holders of this role only talk to a scheduler or write a few lines, and are worth waiting for.
_CONTROL_WAIT_S = 120.0


class LeaseLostError(CkptorchError):
    """Another process took the job over, having found this one silent for too long."""


class Owner(Struct, frozen=True):
    process: Identity
    role: Role


def current_owner(directory: Path) -> Owner | None:
    return _live_owner(directory / "lease", _newest(directory / "lease"), time.time())


class Lease:
    """A context manager. Entering raises `OwnedError` if an owner outlasts `wait_s`."""

    def __init__(self, directory: Path, role: Role, wait_s: float = 0.0) -> None:
        self._directory = directory / "lease"
        self._me = Owner(Identity.of(os.getpid()), role)
        self._wait_s = wait_s
        self._number = 0
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def __enter__(self) -> "Lease":
        began = time.monotonic()
        while owner := self._try_to_take():
            patience = max(self._wait_s, _CONTROL_WAIT_S if owner.role == "control" else 0)
            if time.monotonic() - began >= patience:
                raise OwnedError(self._refusal(owner.process))
            time.sleep(0.05 if owner.process.is_alive() else 1)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        with suppress(FileNotFoundError):
            os.truncate(self._path, 0)

    def check(self) -> None:
        if _newest(self._directory) != self._number:
            raise LeaseLostError(
                f"{self._directory.parent} was moved, or another process has taken the job over."
            )

    @property
    def _path(self) -> Path:
        return self._directory / str(self._number)

    def _try_to_take(self) -> Owner | None:
        """The owner in the way, if there is one."""
        self._directory.mkdir(mode=0o700, exist_ok=True)
        claim = self._directory / f"claim-{os.urandom(6).hex()}"
        try:
            with open(claim, "xb", opener=durable.open_private) as file:
                file.write(durable.encode(self._me, FORMAT))
            # Heartbeats bear the file server's time, so ask the file server what time it is.
            now = claim.stat().st_mtime
            while True:
                newest = _newest(self._directory)
                if owner := _live_owner(self._directory, newest, now):
                    return owner
                self._number = newest + 1
                with suppress(FileExistsError):
                    os.link(claim, self._path)
                # Ask the file, not the call: NFS may report a link that it made as failed.
                if claim.stat().st_nlink > 1:
                    if _newest(self._directory) == self._number:
                        self._sweep(now)
                        return None
                    self._path.unlink(missing_ok=True)
        finally:
            claim.unlink(missing_ok=True)

    def _sweep(self, now: float) -> None:
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                former = path.name.isdigit() and int(path.name) < self._number
                if former or now - path.stat().st_mtime > STALE_S:
                    path.unlink()

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(self._path)

    def _refusal(self, owner: Identity) -> str:
        name = self._directory.parent.name
        way_out = (
            "Pause or cancel it first."
            if owner.is_alive()
            else f"If that node is dead, the job is free again within {STALE_S:.0f} s."
        )
        return f"Job {name!r} is already running, as process {owner.pid} on {owner.host}. {way_out}"


def _newest(directory: Path) -> int:
    try:
        return max((int(name) for name in os.listdir(directory) if name.isdigit()), default=0)
    except FileNotFoundError:
        return 0


def _live_owner(directory: Path, number: int, now: float) -> Owner | None:
    path = directory / str(number)
    try:
        with path.open("rb") as file:  # Opening makes NFS refresh the timestamp.
            owner = durable.decode(file.read(), Owner, FORMAT, path)
            silent_s = now - os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, DamagedError):
        return None
    alive = owner.process.is_alive()
    # A heartbeat from the future means that a clock was set back since it stopped.
    return owner if alive or (alive is None and abs(silent_s) < STALE_S) else None
