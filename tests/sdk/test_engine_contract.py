"""What holds under every engine. A new engine adds a line to WORKLOADS."""

from pathlib import Path

import pytest

from ckptorch.sdk import registry
from support.jobs import wait_for
from support.needs import require
from support.workloads import StanFit, Stepper

# For each engine: its workload, and what that needs.
WORKLOADS = {
    "criu": (Stepper, ["criu"]),
    "dmtcp": (Stepper, ["dmtcp"]),
    "signal": (Stepper, []),
    "stan": (StanFit, ["cmdstan"]),
}


@pytest.fixture(params=WORKLOADS)
def job(request, user):
    workload, needs = WORKLOADS[request.param]
    require(*needs)
    job = workload(user, request.param)
    job.submit(*map(request.getfixturevalue, workload.FIXTURES))
    job.advance()
    return job


def test_every_engine_has_a_workload():
    assert set(registry.engines()) == set(WORKLOADS)


def test_result_survives_cycles_and_nothing_is_left_behind(user, job):
    for _ in range(2):
        user.cycle()
        job.advance()
    user("pause", "job")
    wait_for(lambda: not user.processes(), "a paused job's processes to end")
    assert not user.scratch().exists()
    user("resume", "job")

    status = job.finish()
    assert (status["engine"], status["restores"], status["allocations"]) == (job.engine, 3, 4)
    assert not user.events("setback")
    assert [each["proven"] for each in user.checkpoints()] == [True, True, False]
    wait_for(lambda: not user.processes(), "an ended job's processes to end")
    assert not user.scratch().exists()


def test_requested_checkpoint_verifies_and_carries_the_job_over_a_lost_node(user, job):
    user("checkpoint", "job")
    assert [(each["number"], each["state"]) for each in user.checkpoints()] == [(1, "good")]
    user("verify", "job")
    job.advance()
    assert user.status()["allocations"] == 1

    user.lose_node()
    user("resume", "job")
    job.finish()
    assert [event["number"] for event in user.events("restored")] == [1]
    assert not user.scratch().exists()


def test_damaged_checkpoint_is_found_and_the_one_before_is_used(user, job):
    user("checkpoint", "job")
    job.advance()
    user("pause", "job")
    for file in map(Path, user.checkpoints()[-1]["new_files"]):
        file.chmod(0o600)
        file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()[: 1 << 16]))
    assert user("verify", "job", status=None).returncode

    user("resume", "job")
    job.finish()
    assert [event["number"] for event in user.events("restored")] == [1]
    assert [each["state"] for each in user.checkpoints()] == ["good", "bad"]
