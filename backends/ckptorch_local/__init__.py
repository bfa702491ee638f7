"""The `local` scheduler: one allocation after another on this machine, in the background."""

from ckptorch_local.scheduler import LocalScheduler

__all__ = ["LocalScheduler"]
