"""What is asked of one run of the program, and what came of it."""

from typing import Literal

from msgspec import Struct

from ckptorch.check.outputs import Output
from ckptorch.record.events import Saved
from ckptorch.spec.model import JobSpec


class Order(Struct, frozen=True, kw_only=True):
    spec: JobSpec
    place: str
    """An empty directory, for all that the run writes."""
    writable: tuple[str, ...] | None
    """Besides the working directory. None to run in a copy of that, with no sandbox."""
    engine: str | None = None
    """None for a plain run."""
    stops: int = 0
    slice_s: float = 0.0
    """How long the program runs before each stop."""
    stop_s: float = 0.0
    """How long each stop of a plain run lasts."""
    last_s: float
    """The longest that the program runs after its last stop."""
    save_every_s: float | None = None
    """How often it is saved after its last stop."""
    goal_bytes: int | None = None
    """For a program that will not end in time: how much a plain run wrote."""


class Trouble(Struct, frozen=True):
    kind: Literal["bad input", "no sandbox", "unsupported", "unavailable", "fails"]
    reason: str


class Run(Struct, kw_only=True):
    trouble: Trouble | None = None
    status: int | None = None
    """The command's, as a shell gives it, if it ended."""
    run_s: float = 0.0
    elapsed_s: float = 0.0
    """With its stops."""
    outputs: dict[str, Output] = {}
    rewritten: set[str] = set()
    """Outputs that were seen to change other than by growing."""
    sizes_at_first_save: dict[str, int] = {}
    saves: list[Saved] = []
    restores_s: list[float] = []
    warnings: list[str] = []
