"""What the supervisor of a group on several nodes and those of its parts say to each other.

Each message is a line of JSON. None is stored, and both sides run the same release.
"""

from typing import Literal

from msgspec import Struct


class _Message(Struct, frozen=True, tag=True):
    pass


# To a part


class Ping(_Message, frozen=True):
    may_run: bool
    """False while the whole job's lease cannot be renewed."""
    is_out_of_time: bool
    """The allocation is so near its end that a save that hangs must be given up."""


class Launch(_Message, frozen=True):
    ticket: str
    number: int
    """The part's own number for the checkpoint to restore, or 0 for the beginning."""
    token: str
    """Unique to this launch of the group."""
    is_local: bool
    """All parts are on one node."""


class RemoveDirectories(_Message, frozen=True):
    """Every part is `Ready`, so those that another's files had kept in place may be empty now."""


class Connect(_Message, frozen=True):
    """Every part is `Ready`."""

    switches: dict[str, tuple[str, int]]
    """The host and port of each, by its part's address on the private network."""


class Save(_Message, frozen=True):
    is_last: bool


class Proceed(_Message, frozen=True):
    """Every part is `Captured`, or else the cut is given up."""

    how: Literal["run on", "stay frozen", "give up"]


class Settle(_Message, frozen=True):
    """The cut is over, whether or not it counts."""

    keep: tuple[int, ...]
    """The part's checkpoints that belong to a kept cut."""
    newest: int | None
    """The one to which a recovery would go back."""
    runs_on: bool


class Stop(_Message, frozen=True):
    """End the part's processes. It may come at any moment, and is answered with `Idle`."""


class Exit(_Message, frozen=True):
    """The allocation is over."""


Order = Ping | Launch | RemoveDirectories | Connect | Save | Proceed | Settle | Stop | Exit


# From a part


class Pong(_Message, frozen=True):
    has_storage: bool
    """False while its own lease cannot be renewed, and its members are held still for that."""


class Ready(_Message, frozen=True):
    """Its files are rolled back, and its switch listens."""

    host: str
    port: int
    directories_left: int
    """How many it has not been able to remove."""


class Unreachable(_Message, frozen=True):
    """It cannot connect to another part's switch, and waits for `Stop`."""

    address: str
    """That part's, on the private network."""
    error: str


class Running(_Message, frozen=True):
    from_copy: bool
    """It was restored from a copy on its own node."""


class Captured(_Message, frozen=True):
    """It is frozen, and nothing that happens from now on changes its checkpoint."""


class Stored(_Message, frozen=True):
    number: int | None
    error: str = ""
    may_pass: bool = False
    """The error was one of the storage."""
    may_retry: bool = False


class Finished(_Message, frozen=True):
    members: tuple[str, ...]
    """All of its members that have exited with status 0."""
    after_memory_kill: bool


class Failing(_Message, frozen=True):
    """It is about to be `Idle`, and its journal will say why."""


class Idle(_Message, frozen=True):
    """Its processes are gone, and it waits for the next `Launch`."""

    free_bytes: int
    """Of its node's memory."""


Reply = Pong | Ready | Unreachable | Running | Captured | Stored | Finished | Failing | Idle
