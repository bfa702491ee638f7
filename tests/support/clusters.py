"""Fixtures for real scheduler daemons. Each gives a `Cluster`, with `env` and `run(*argv)`."""

from contextlib import ExitStack

import pytest

from support.condor_daemons import CondorPool
from support.gridengine_daemons import GridEngineCluster
from support.needs import require
from support.slurm_daemons import SlurmCluster


@pytest.fixture(scope="session")
def slurm_cluster():
    require("slurm")
    with SlurmCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def gridengine_cluster():
    require("gridengine")
    with GridEngineCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def condor_pool():
    require("htcondor")
    with CondorPool() as pool:
        yield pool


@pytest.fixture
def make_slurm_cluster():
    """Starts a cluster for this test alone: `make_slurm_cluster("JobRequeue=0", grace_s=5)`."""
    require("slurm")
    with ExitStack() as stack:
        yield lambda *settings, **options: stack.enter_context(SlurmCluster(*settings, **options))


@pytest.fixture
def make_condor_pool():
    """Starts a pool for this test alone: `make_condor_pool("NUM_CPUS = 1")`."""
    require("htcondor")
    with ExitStack() as stack:
        yield lambda *settings: stack.enter_context(CondorPool(*settings))
