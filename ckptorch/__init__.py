"""Carry an unmodified program across the walltime limits of a shared cluster.

The names in `__all__` are the whole public API. See docs/reference/python-api.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ckptorch.errors import (
    CkptorchError,
    DamagedError,
    EngineError,
    FormatError,
    InputError,
    SchedulerError,
)

__all__ = [
    "CheckpointInfo",
    "CkptorchError",
    "DamagedError",
    "EngineError",
    "FormatError",
    "InputError",
    "Job",
    "SchedulerError",
    "Status",
    "TrialStatus",
    "WorkerStatus",
    "submit",
    "submit_array",
]

# Every process of ckptorch imports this file, and few need these.
_MODULES = {
    "CheckpointInfo": "status",
    "Job": "job",
    "Status": "status",
    "TrialStatus": "status",
    "WorkerStatus": "status",
    "submit": "sources",
    "submit_array": "sources",
}

if TYPE_CHECKING:
    from ckptorch.api.job import Job
    from ckptorch.api.sources import submit, submit_array
    from ckptorch.api.status import CheckpointInfo, Status
    from ckptorch.group.status import WorkerStatus
    from ckptorch.sweep.results import TrialStatus
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"ckptorch.api.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
