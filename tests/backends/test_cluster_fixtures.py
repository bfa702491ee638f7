"""The test clusters run jobs, cannot be reached from other hosts, and leave nothing behind."""

import os
import sys

import psutil
import pytest

from support.gridengine_daemons import GridEngineCluster
from support.jobs import wait_for
from support.slurm_daemons import SlurmCluster


def listening_addresses(processes):
    return {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


@pytest.mark.needs("slurm")
def test_slurm_cluster_runs_a_job_and_cleans_up(tmp_path):
    others = set(psutil.Process().children())
    output = tmp_path / "output"
    with SlurmCluster("KillWait=7") as cluster:
        daemons = set(psutil.Process().children()) - others
        assert listening_addresses(daemons) == {"127.0.0.1"}
        assert "= 7 sec" in cluster.run("scontrol", "show", "config").stdout
        script = "echo $$ $SLURMD_NODENAME; exec sleep 600"
        cluster.run("sbatch", "-w", "n2", "-o", output, "--wrap", script, cwd=tmp_path)
        cluster.wait_until(lambda: output.exists() and "n2" in output.read_text(), "the job ran")
        job = psutil.Process(int(output.read_text().split()[0]))
    assert not [process for process in (job, *daemons) if process.is_running()]
    assert not cluster.dir.exists()


@pytest.mark.slow
@pytest.mark.needs("gridengine")
def test_gridengine_cluster_runs_a_job_in_its_own_network_and_cleans_up(tmp_path):
    others = set(psutil.Process().children(recursive=True))
    output = tmp_path / "output"
    with GridEngineCluster("max_u_jobs 77") as cluster:
        daemons = set(psutil.Process().children(recursive=True)) - others
        networks = {os.readlink(f"/proc/{daemon.pid}/ns/net") for daemon in daemons}
        assert len(networks) == 2
        assert os.readlink("/proc/self/ns/net") not in networks
        assert " 77\n" in cluster.run("qconf", "-sconf").stdout
        script = "echo $$ $(hostname); exec sleep 600"
        cluster.run("qsub", "-S", "/bin/sh", "-l", "h=n2", "-j", "y", "-o", output, input=script)
        cluster.wait_until(lambda: output.exists() and "n2" in output.read_text(), "the job ran")
        job = psutil.Process(int(output.read_text().split()[-2]))
    wait_for(lambda: not any(each.is_running() for each in (job, *daemons)), "their end")
    assert not cluster.dir.exists()


@pytest.mark.slow
def test_condor_pool_runs_a_job_from_the_bindings(condor_pool, tmp_path):
    submit = (
        "import htcondor2 as h;"
        "h.Schedd().submit(h.Submit('executable=/bin/echo\\narguments=hello\\noutput=output'))"
    )
    condor_pool.run(sys.executable, "-c", submit, cwd=tmp_path)
    output = tmp_path / "output"
    condor_pool.wait_until(lambda: output.exists() and output.read_text(), "the job ran")
    assert output.read_text() == "hello\n"
