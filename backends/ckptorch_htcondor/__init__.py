"""The `htcondor` scheduler, with a shared file system or with file transfer."""

from ckptorch_htcondor.scheduler import HtcondorScheduler

__all__ = ["HtcondorScheduler"]
