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
    "submit", "submit_array", "statuses", "Job", "Executor", "Future",
    "Status", "CheckpointInfo", "TrialStatus", "WorkerStatus",
    "NodeStatus", "CutStatus", "RecoveryStatus",
    "CkptorchError", "DamagedError", "EngineError", "FormatError", "InputError", "SchedulerError",
]  # fmt: skip

# Every process of ckptorch imports this file, and few need these.
_LAZY = {
    "api.job": ("Job",),
    "api.many": ("statuses",),
    "api.submit": ("submit", "submit_array"),
    "control.status": ("CheckpointInfo", "Status", "TrialStatus"),
    "control.worker_status": ("CutStatus", "NodeStatus", "RecoveryStatus", "WorkerStatus"),
    "executor.future": ("Future",),
    "executor.pool": ("Executor",),
}

if TYPE_CHECKING:
    from ckptorch.api.job import Job
    from ckptorch.api.many import statuses
    from ckptorch.api.submit import submit, submit_array
    from ckptorch.control.status import CheckpointInfo, Status, TrialStatus
    from ckptorch.control.worker_status import CutStatus, NodeStatus, RecoveryStatus, WorkerStatus
    from ckptorch.executor.future import Future
    from ckptorch.executor.pool import Executor
else:

    def __getattr__(name):
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(f"ckptorch.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
