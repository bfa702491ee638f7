"""Runs the SDK's engine contract against every engine that ships with ckptorch."""

import pytest

from ckptorch.sdk import registry
from ckptorch.sdk.testing import Driver, EngineContract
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


@pytest.fixture
def driver(user):
    with Driver(user.dir, {}, user.env) as driver:
        user.env = driver.env  # The workloads submit their jobs through `user`.
        yield driver


@pytest.fixture(params=WORKLOADS)
def job(request, user, driver):
    workload, needs = WORKLOADS[request.param]
    require(*needs)
    job = workload(user, request.param)
    job.submit(*map(request.getfixturevalue, workload.FIXTURES))
    return job


def test_every_engine_has_a_workload():
    assert set(registry.engines()) == set(WORKLOADS)


class TestEngine(EngineContract):
    """Adds checks of what is no public interface: the journal and the scratch directory."""

    def test_a_job_survives_pauses_and_leaves_no_process(self, driver, job):
        super().test_a_job_survives_pauses_and_leaves_no_process(driver, job)
        assert driver.status()["engine"] == job.engine
        assert not job.user.events("setback")
        assert [each["proven"] for each in job.user.checkpoints()] == [True, True, False]
        assert not job.user.scratch().exists()

    def test_a_job_survives_a_lost_node_and_a_damaged_save(self, driver, job):
        super().test_a_job_survives_a_lost_node_and_a_damaged_save(driver, job)
        assert [event["number"] for event in job.user.events("restored")] == [1, 1]
        assert not job.user.scratch().exists()

    def test_a_paused_job_leaves_no_scratch_directory(self, user, job):
        job.advance()
        assert user.scratch().exists()
        user("pause", "job")
        wait_for(lambda: not user.processes(), "a paused job's processes to end")
        assert not user.scratch().exists()
