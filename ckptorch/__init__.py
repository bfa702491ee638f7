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
    "CheckpointInfo": "control.status",
    "Job": "api.job",
    "Status": "control.status",
    "TrialStatus": "control.status",
    "WorkerStatus": "control.status",
    "submit": "api.submit",
    "submit_array": "api.submit",
}

if TYPE_CHECKING:
    from ckptorch.api.job import Job
    from ckptorch.api.submit import submit, submit_array
    from ckptorch.control.status import CheckpointInfo, Status, TrialStatus, WorkerStatus
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"ckptorch.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
