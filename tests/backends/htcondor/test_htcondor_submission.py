"""Submitting to a real queue that is down, loses its reply, or refuses the job."""

# ruff: noqa: F811

import pytest

from support.condor_jobs import CondorUser, condor, only  # noqa: F401

pytestmark = pytest.mark.slow

NEVER_STARTS = {"options": {"requirements": "TARGET.Memory < 0"}}

# Notes the outcome of each request to queue a job, and can hide the first reply from ckptorch.
WATCHED_BINDINGS = """\
import pathlib, htcondor2

log, real_schedd = pathlib.Path(__file__).with_name("requests"), htcondor2.Schedd

def note(outcome):
    with log.open("a") as file:
        print(outcome, file=file)

class Schedd(real_schedd):
    def __init__(self):
        try:
            super().__init__()
        except Exception:
            note("failed")
            raise

    def submit(self, description):
        try:
            reply = super().submit(description)
        except Exception:
            note("failed")
            raise
        is_first = not log.exists()
        note("queued")
        if {lose_reply} and is_first:
            raise htcondor2.HTCondorException("Unable to commit transaction:")
        return reply

htcondor2.Schedd = Schedd
"""


def watch_requests(user, lose_reply=False):
    """Returns a function that lists the outcomes so far."""
    folder = user.root / "site"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(WATCHED_BINDINGS.format(lose_reply=lose_reply))
    user.env["PYTHONPATH"] = str(folder)
    log = folder / "requests"
    return lambda: log.read_text().split() if log.exists() else []


def queued_ids(pool):
    return pool.run(
        "condor_q", "-constraint", "JobStatus == 1", "-af:j", "JobStatus"
    ).stdout.split()[::2]


@only("shared")
def test_a_submission_whose_reply_is_lost_is_found_and_not_doubled(condor):
    condor.submit("true", name="other", htcondor=NEVER_STARTS)
    other = condor.user.status("other")["scheduler_id"]
    requests = watch_requests(condor.user, lose_reply=True)
    condor.submit("true", htcondor=NEVER_STARTS)
    assert requests() == ["queued"]
    assert queued_ids(condor.pool) == [other, condor.id]


def test_a_submission_waits_for_a_queue_that_is_down(user, make_condor_pool):
    pool = make_condor_pool()
    condor = CondorUser(user, pool, "shared")
    pool.run("condor_off", "-fast", "-daemon", "schedd")
    pool.wait_until(lambda: pool.run("condor_q", check=False).returncode, "the queue was down")
    requests = watch_requests(user)
    submit = user.start("submit", condor.write_job("true", htcondor=NEVER_STARTS))
    user.until(lambda: "failed" in requests(), "a failed request")
    pool.run("condor_on", "-daemon", "schedd")
    assert submit.wait() == 0
    assert queued_ids(pool) == [condor.id]


def test_a_refusal_gives_the_queues_reason_and_is_not_retried(user, make_condor_pool):
    pool = make_condor_pool(
        "SUBMIT_REQUIREMENT_NAMES = Project",
        "SUBMIT_REQUIREMENT_Project = ProjectName =!= undefined",
        'SUBMIT_REQUIREMENT_Project_REASON = "Name your project"',
    )
    job = CondorUser(user, pool, "shared").write_job("true")
    requests = watch_requests(user)
    assert "Name your project" in user("submit", job, status=2).stderr
    assert requests() == ["failed"]
