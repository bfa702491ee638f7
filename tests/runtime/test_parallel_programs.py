"""Programs that start their own ranks or workers on one node, and need no `workers` key."""

import subprocess
import sys

import pytest

from support.jobs import PROGRAMS
from support.nodes import assert_identical_across_nodes

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]

R_CLUSTER = """
cluster <- parallel::makeCluster(2, master = "127.0.0.1", port = as.integer(Sys.getenv("PORT")))
for (step in 0:5) {
  while (scan("gate", quiet = TRUE) <= step) Sys.sleep(0.02)
  cat("step", step, unlist(parallel::clusterApply(cluster, 1:2, function(n, s) n * s, step)), "\\n")
}
parallel::stopCluster(cluster)
"""


@pytest.mark.needs("mpi")
@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_mpi(user, mpi):
    subprocess.run([f"mpicc.{mpi}", PROGRAMS / "ranks.c"], cwd=user.dir, check=True)
    user.env["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    assert_identical_across_nodes(user, [f"mpiexec.{mpi}", "-n", "2", "./a.out"], "auto")


@pytest.mark.needs("torch")
def test_torchrun(user):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert_identical_across_nodes(user, [*torchrun, str(PROGRAMS / "gloo_ranks.py")], "auto")


@pytest.mark.needs("r")
def test_r_cluster(user):
    user.env["PORT"] = "11777"
    assert_identical_across_nodes(user, ["Rscript", "-e", R_CLUSTER], "auto")
