"""The test clusters run jobs, cannot be reached from other hosts, and leave nothing behind."""

import os
import subprocess
import sys
from pathlib import Path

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


def test_networked_slurm_nodes_are_apart_and_can_be_lost(networked_user):
    user, cluster = networked_user, networked_user.cluster
    script = f"hostname >{cluster.scratch}/name; grep CapEff /proc/self/status; ip -o -4 route"
    lines = cluster.run("srun", "-N5", "sh", "-c", script, cwd=user.dir).stdout.splitlines()
    assert {line.split()[-1] for line in lines} == {"0" * 16, *map(cluster.address, cluster.nodes)}
    assert len(lines) == 10
    assert all((cluster.disk(node) / "name").read_text() == f"{node}\n" for node in cluster.nodes)

    cluster.only_on("n2")
    user.sbatch("#!/bin/sh\nexec sleep 600\n", "--no-requeue")
    wait_for(user.processes, "the job to start")
    cluster.power_off("n2")
    assert not user.processes()
    assert not list(cluster.disk("n2").iterdir())
    assert cluster.run("squeue", "-h", "-o", "%N %T").stdout == "n2 RUNNING\n"
    cluster.mark_down("n2")
    cluster.power_on("n2")
    assert cluster.run("srun", "hostname", cwd=user.dir).stdout == "n2\n"


@pytest.mark.slow
@pytest.mark.needs("criu")
def test_job_is_restored_on_another_networked_slurm_node(networked_user):
    user, cluster = networked_user, networked_user.cluster
    cluster.only_on("n1")
    user.begin()
    user("checkpoint", "job")
    cluster.only_on("n2")
    cluster.power_off("n1")
    for lease in (user.job_dir() / "lease").iterdir():
        os.utime(lease, (0, 0))  # Or the next node would wait a minute for a sign of life.
    cluster.mark_down("n1")
    user.wait_for_events("restored")
    assert user.field("NodeList") == "n2"
    user.finish()


@pytest.mark.needs("slurm")
def test_networked_slurm_cluster_ends_with_an_owner_that_is_killed():
    script = """
from support.slurm_network import NetworkedSlurmCluster
with NetworkedSlurmCluster(nodes=1) as cluster:
    cluster.run("srun", "setsid", "sh", "-c", "sleep 600 >/dev/null 2>&1 &")
    print(cluster.dir, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], **pipes
    ) as owner:
        directory = Path(owner.stdout.readline().strip())
        assert (directory / "slurm.conf").exists()
        processes = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    wait_for(lambda: not any(each.is_running() for each in processes), "their end")
    assert not directory.exists()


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
