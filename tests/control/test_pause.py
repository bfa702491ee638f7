"""A pause that cannot save leaves the job running, whatever kind of job it is."""

import json

import pytest

from support import workers
from support.jobs import program
from support.outage import Outage

STEPPER = program("stepper", 3)


def is_refused(user):
    return "runs on" in user("pause", "job", status=70).stderr


def test_signal(user):
    outage = Outage(user)
    user.allow(1)
    user.submit(STEPPER, engine="signal", checkpoint={"every": "never"})
    user.wait_for_output("step 1")
    with outage.of("/checkpoints"):
        assert is_refused(user)
    user.allow(3)
    status = user.wait()
    assert (status["state"], status["allocations"]) == ("completed", 1)
    assert user.stdout().count("step") == 3


def test_ranks_that_save_themselves(user):
    outage = Outage(user)
    user.allow(1)
    group = {"count": 2, "recovery": "group"}
    policy = {"every": "never", "ignore": ["steps.txt"]}
    user.submit(STEPPER, engine="signal", workers=group, checkpoint=policy)
    workers.wait_for_all(user, "step 1", 2)
    with outage.of("/workers/1/checkpoints/"):
        assert is_refused(user)
    user.allow(3)
    status = user.wait()
    assert (status["state"], status["allocations"]) == ("completed", 1)


@pytest.mark.needs("criu")
def test_independent_workers(user, counter):
    outage = Outage(user)
    user.submit(counter.COMMAND, engine="criu", workers={"count": 2}, checkpoint={"every": "never"})
    workers.wait_for_all(user, "count 1", 2)
    with outage.of("/workers/1/checkpoints/"):
        assert is_refused(user)
    status = counter.finish()
    assert (status["allocations"], workers.each(status, "deaths")) == (1, [0, 0])
    assert workers.each(status, "restores") == [1, 0]
    assert workers.log(user, 1) == counter.OUTPUT


@pytest.mark.needs("criu")
def test_sweep(user, counter):
    outage = Outage(user)
    job = {"command": counter.COMMAND, "scheduler": "local", "engine": "criu"}
    metric = {"name": "count", "pattern": r"count (\d)"}
    sweep = {"job": job, "space": {"x": {"grid": [1, 2]}}, "metric": metric, "parallel": 2}
    (user.dir / "job.yaml").write_text(json.dumps(sweep))
    user("sweep", "job.yaml")
    for trial in ("job-000", "job-001"):
        user.wait_for_output("count 1", trial)
    with outage.of("/job-001/checkpoints/"):
        assert is_refused(user)
    counter.allow(4)
    status = user.wait()
    assert (status["state"], status["allocations"]) == ("completed", 1)
    assert user.stdout("job-000") == user.stdout("job-001") == counter.OUTPUT
    assert len(user.events("began", "job-001")) == 1
