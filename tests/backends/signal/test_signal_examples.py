"""The examples that save themselves end as an uninterrupted run does."""

import subprocess
import sys

import pytest

from support.jobs import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.heavy]


def uninterrupted_output(user, command):
    done = subprocess.run(command, cwd=user.dir, capture_output=True, text=True, check=True)
    assert "weights:" in done.stdout
    return done.stdout


def wait_for_progress(user):
    lines = user.stdout().count("\n")
    wait_for(lambda: user.stdout().count("\n") > lines, "more output")


@pytest.mark.needs("torch", "slurm")
def test_pytorch_ends_with_identical_weights_across_slurm_requeues(user, slurm_cluster):
    user.env |= slurm_cluster.env
    user.copy_example("pytorch-signal")
    command = [sys.executable, "train.py", "3000"]
    user.submit(command, engine="signal", scheduler="slurm", walltime="30m")
    job_id = user.status()["scheduler_id"]

    # SLURM's warning of the time limit, twice, and then TERM for every process of the job.
    warn, evict = ["scancel", "--batch", "--signal=USR1", job_id], ["scontrol", "requeue", job_id]
    for restores, interruption in enumerate([warn, warn, evict]):
        user.wait_for_events("restored", restores)
        wait_for_progress(user)
        slurm_cluster.run(*interruption)

    status = user.wait()
    assert (status["state"], status["allocations"]) == ("completed", 4), user.log()
    assert status["restores"] == 3
    assert [event["number"] for event in user.events("restored")][:2] == [1, 2]
    assert not user.events("setback")
    assert user.stdout() == uninterrupted_output(user, command)


@pytest.mark.needs("lightning")
def test_lightning_ends_with_identical_weights(user):
    user.copy_example("lightning")
    command = [sys.executable, "train.py", "60"]
    user.submit(command, engine="signal")
    wait_for_progress(user)
    user.cycle()

    status = user.wait()
    assert (status["state"], status["restores"]) == ("completed", 1), user.log()
    assert user.stdout() == uninterrupted_output(user, command)
