import os

import pytest

_SUPPORT = """
    needs clusters cmdstan jobs counter release installed_wheel slurm_jobs gridengine_jobs
    stand_in_gpus slurm_network
"""
pytest_plugins = [f"support.{name}" for name in _SUPPORT.split()]
collect_ignore = ["cluster", "gpu"]  # Unless they are named, as by `make test-cluster`.


def pytest_configure():
    if os.geteuid() == 0:
        raise pytest.UsageError(
            "The tests must not run as root. `make test` and `scripts/as-test-user pytest`"
            " run them as an ordinary user."
        )
    os.environ["OMP_WAIT_POLICY"] = "passive"  # Threads that spin would starve the other tests.
    # No test may find the site's real scheduler. Test clusters name their own files.
    os.environ["SLURM_CONF"] = os.devnull
    os.environ["CONDOR_CONFIG"] = os.devnull
    for name in list(os.environ):
        if name != "SLURM_CONF" and name.startswith(("SLURM_", "SBATCH_", "_CONDOR_", "SGE_")):
            del os.environ[name]
    os.environ["SGE_ROOT"] = os.devnull
