"""The release's batch script waits in a real SLURM queue while ckptorch is upgraded."""

import pytest

from support.jobs import program
from support.release import run

pytestmark = [pytest.mark.slow, pytest.mark.needs("release", "slurm", "criu")]
STEPS = 5
COMMAND = program("stepper", STEPS)
SLURM_KEYS = {"partition": "low", "time_min": "10m", "options": ["--comment=from the release"]}


@pytest.fixture
def user(make_slurm_cluster, make_slurm_user, environment):
    """Has a cluster of their own, because these tests close a partition."""
    user = make_slurm_user(make_slurm_cluster())
    environment.activate(user)
    return user


def set_partition(user, state):
    """A partition that is down accepts jobs and lets them run on, but starts none."""
    user.cluster.run("scontrol", "update", "PartitionName=low", f"State={state}")


def warn_of_time_limit(user):
    user.cluster.run("scancel", "--batch", "--signal=USR1", user.id())


def upgrade_while_pending(user, environment, name="job"):
    user.until(lambda: user.field("State", name) == "PENDING", "the job to wait in the queue")
    user.wait_for_exit_of_processes()
    environment.upgrade()
    assert user.status(name)["state"] == "queued"
    set_partition(user, "UP")


@pytest.mark.parametrize("has_run", [False, True], ids=["never-started", "requeued"])
def test_a_queued_job_runs_and_is_requeued_by_todays_code(user, environment, has_run):
    set_partition(user, "UP" if has_run else "DOWN")
    user("submit", user.write_job(COMMAND, walltime="30m", slurm=SLURM_KEYS))
    slurm_id = user.id()
    if has_run:
        user.step_to(1)
        set_partition(user, "DOWN")
        warn_of_time_limit(user)
    upgrade_while_pending(user, environment)

    user.step_to(2)
    warn_of_time_limit(user)
    user.wait_for_events("restored", has_run + 1)
    assert (user.id(), user.field("RestartCnt")) == (slurm_id, str(has_run + 1))

    # For a new batch script, today's code has to read the `slurm:` keys that the release stored.
    user.step_to(3)
    user.cycle()
    assert user.id() != slurm_id
    assert (user.field("Partition"), user.field("Comment")) == ("low", "from the release")
    assert "TimeMin=00:10:00" in user.cluster.run("scontrol", "show", "job", user.id()).stdout

    user.allow(STEPS)
    assert user.wait()["state"] == "completed", user.log()
    assert environment.versions_run("submit") == ["release"]
    assert environment.versions_run(user.job_dir()) == ["release"] * has_run + ["today"]
    plain = user.root / "uninterrupted"
    plain.mkdir()
    (plain / "gate").write_text(str(STEPS))
    assert user.stdout() == run(*COMMAND, cwd=plain)
    assert (user.dir / "steps.txt").read_text() == (plain / "steps.txt").read_text()


def test_a_queued_array_runs_each_task(user, environment):
    set_partition(user, "DOWN")
    user("submit", user.write_job("echo task $CKPTORCH_TASK", array="1,3", slurm=SLURM_KEYS))
    upgrade_while_pending(user, environment, "job.1")

    assert environment.versions_run("submit") == ["release"]
    for task in (1, 3):
        name = f"job.{task}"
        assert (user.wait(name)["state"], user.stdout(name)) == ("completed", f"task {task}\n")
        assert environment.versions_run(user.job_dir(name)) == ["today"]
