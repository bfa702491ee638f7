"""What a running job is doing right now. Only for display, so it is neither synced nor kept."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from ckptorch.base import durable
from ckptorch.errors import CkptorchError

FORMAT = 1
_NAME = "pulse.json"

Activity = Literal["running", "saving", "restoring"]


class Pulse(Struct, frozen=True):
    activity: Activity
    cpu_percent: float | None = None
    """100 is one core."""
    memory_bytes: int | None = None
    done_bytes: int = 0
    total_bytes: int = 0
    """Of a save or a restore. A save's total is an estimate, which `done_bytes` may pass."""
    at: float = field(default_factory=time.time)


def read_pulse(directory: Path) -> Pulse | None:
    """It outlives a killed supervisor, so believe it only of a job that has an owner."""
    with suppress(OSError, CkptorchError):
        return durable.decode((directory / _NAME).read_bytes(), Pulse, FORMAT, _NAME)
    return None


def write_pulse(directory: Path, pulse: Pulse | None) -> None:
    draft = directory / f".{_NAME}"
    with suppress(OSError):
        if pulse:
            with open(draft, "wb", opener=durable.open_private) as file:
                file.write(durable.encode(pulse, FORMAT))
            draft.replace(directory / _NAME)
        else:
            (directory / _NAME).unlink()
