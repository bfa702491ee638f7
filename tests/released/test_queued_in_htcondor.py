"""The release's job waits in a real HTCondor queue while ckptorch is upgraded."""

# ruff: noqa: F811

import pytest

from support.condor_jobs import condor  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.needs("release", "htcondor", "criu")]


def test_a_queued_job_goes_on_and_todays_code_resumes_it(condor, environment):
    user, folder = condor.user, condor.user.job_dir() / "htcondor"
    environment.activate(user)
    condor.submit_stepper(3)
    condor.wait_for_output("step 0")
    condor.pool.run("condor_hold", condor.id)
    condor.wait_for_events("ended")
    user.wait_for_exit_of_processes()
    released_script = (folder / "start.sh").read_text()
    environment.upgrade()

    # The release's script runs twice more: it restores the job, and then requeues it.
    condor.pool.run("condor_release", condor.id)
    condor.wait_for_output("step 1")
    condor.pool.run("condor_vacate_job", condor.id)
    condor.wait_for_output("step 2")
    user("pause", "job")
    assert condor.wait_for_end()["state"] == "paused"

    if condor.mode == "transfer":
        # Only the release's order.json tells today's code that the inputs are packed already.
        (user.dir / "step.py").unlink()
    user("resume", "job")
    assert condor.finish_stepper()["restores"] == 3
    assert environment.versions_run("submit") == ["release"]
    if condor.mode == "transfer":
        assert "ckptorch_htcondor.transfer.agent" in released_script
        assert "ckptorch.transfer.agent" in (folder / "start.sh").read_text()
    else:
        assert environment.versions_run(user.job_dir()) == ["release", "today"]
