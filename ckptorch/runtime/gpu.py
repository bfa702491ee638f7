"""Finds out that a job uses a GPU, before an engine fails to save it."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

from ckptorch.errors import InputError
from ckptorch.sdk.engine import Engine
from ckptorch.sdk.engine_tools import GPU_VARIABLES
from ckptorch.spec.model import JobSpec

# What schedulers write in `GPU_VARIABLES` for an allocation with no GPU.
_NONE = ("", "-1", "10000", "NoDevFiles")
_DEVICE = re.compile(r"/dev/(nvidia(\d+|-uvm)|kfd|dri/renderD\d+)")


def granted(spec: JobSpec, env: Mapping[str, str]) -> str | None:
    """What shows that the job is given a GPU, if anything does."""
    if spec.resources.gpus:
        return f"resources.gpus is {spec.resources.gpus}"
    return ", ".join(f"{n}={env[n]}" for n in GPU_VARIABLES if env.get(n, "") not in _NONE) or None


class DeviceWatch:
    """Ends a running job that holds a GPU device open, if its engine objects to that."""

    def __init__(self, spec: JobSpec, engine: Engine) -> None:
        self._spec = spec
        self._engine = engine
        self._earlier: set[tuple[int, str]] = set()

    def check(self, processes: Iterable[psutil.Process]) -> None:
        """Raises `InputError`. It takes two looks, so that a passing `nvidia-smi` does no harm."""
        held = {(process.pid, device) for process in processes for device in _devices(process.pid)}
        lasting, self._earlier = held & self._earlier, held
        if lasting:
            sign = f"it has opened {min(lasting)[1]}"
            found = self._engine.objection(self._spec, {"gpu": sign})
            if found and found.fatal:
                raise InputError(f"This job cannot be saved. {found.reason}")


def _devices(pid: int) -> list[str]:
    paths = []
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                paths.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return list(filter(_DEVICE.fullmatch, paths))
