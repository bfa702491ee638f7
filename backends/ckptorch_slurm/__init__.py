"""The `slurm` scheduler: a batch job that requeues itself until the command ends."""

from ckptorch_slurm.scheduler import SlurmScheduler

__all__ = ["SlurmScheduler"]
