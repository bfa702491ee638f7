"""`recovery: group`: all go back together."""

import os

import pytest

from support import workers
from support.jobs import program, wait_for

STEPS = 6


def talkers_output(rank):
    values, lines = [1, 2, 3], ["loaded\n"]
    for step in range(1, STEPS + 1):
        values = [value + sum(values) for value in values]
        lines.append(f"step {step} {values[rank]}\n")
    return "".join(lines)


def submit_talkers(user, **keys):
    user.allow(1)
    command = program("talker", STEPS)
    crew = {"count": 3, "recovery": "group", "leader": command}
    user.submit(command, workers=crew, **{"checkpoint": {"every": "never"}, **keys})
    workers.wait_for_all(user, "step 1", 3)


def advance(user, step, count=3):
    user.allow(step)
    workers.wait_for_all(user, f"step {step}", count)


def finish_talkers(user):
    user.allow(STEPS)
    status = user.wait()
    assert status["state"] == "completed", user.log()
    assert [workers.log(user, rank) for rank in range(3)] == list(map(talkers_output, range(3)))
    assert user("logs", "job", "--rank", "leader").stdout.startswith("total")
    return status


@pytest.mark.needs("criu")
def test_a_group_is_rolled_back_with_its_connections_inside_one_allocation(user):
    submit_talkers(user, checkpoint={"every": "never", "rehearse": "always"})
    workers.kill(user, 0)  # Before any checkpoint.
    advance(user, 2)
    user("checkpoint", "job")
    user.wait_for_events("proven")
    advance(user, 3)
    workers.kill(user, 2)
    user.wait_for_events("restored")
    assert user.status()["allocations"] == 1
    user.cycle()
    status = finish_talkers(user)
    assert (len(user.events("started")), workers.each(status, "deaths")) == (2, [1, 0, 1])


@pytest.mark.needs("criu")
def test_a_cut_after_a_death_is_never_committed(user):
    submit_talkers(user)
    user("checkpoint", "job")
    victim = workers.process_of(user, 1)
    shell = victim.parent()
    shell.suspend()  # So that nobody has noticed the death when the group is frozen.
    victim.kill()
    assert "worker 1 had ended" in user("checkpoint", "job", status=70).stderr
    shell.resume()
    user.wait_for_events("restored")
    assert finish_talkers(user)["checkpoints"] == 1


@pytest.mark.needs("criu")
def test_retries_bound_the_recoveries(user):
    submit_talkers(user, limits={"retries": 0})
    workers.kill(user, 1)
    status = user.wait()
    assert status["state"] == "failed" and "limits.retries" in status["reason"]


@pytest.mark.parametrize(
    "engine", [pytest.param("criu", marks=pytest.mark.needs("criu")), "signal"]
)
def test_a_ranks_own_failure_is_final(user, engine):
    command = "[ $RANK = 0 ] && sleep 600; exit 137"  # As a shell would report SIGKILL.
    file = user.write_job(command, engine=engine, workers={"count": 2, "recovery": "group"})
    user("submit", file, "--wait", status=137)
    assert not user.events("setback")


def submit_savers(user, *options):
    user.allow(1)
    for rank in "01":
        (user.dir / rank).mkdir()
        (user.dir / rank / "gate").symlink_to("../gate")
    command = f"cd $RANK && exec {' '.join(program('stepper', STEPS, *options))}"
    crew = {"count": 2, "recovery": "group"}
    user.submit(command, engine="signal", workers=crew, checkpoint={"every": "never"})
    workers.wait_for_all(user, "step 1", 2)


def test_ranks_that_save_themselves_count_only_together(user):
    submit_savers(user)
    user("checkpoint", "job")
    advance(user, 3, 2)
    # Rank 0 saves step 3, but rank 1 dies before it can.
    late = workers.process_of(user, 1)
    late.suspend()
    saving = user.start("checkpoint", "job")
    wait_for(lambda: len(list(user.job_dir().glob("workers/0/checkpoints/*.manifest"))) == 2)
    user.allow(1)
    late.kill()
    assert saving.wait() == 70
    user.wait_for_events("restored", 2)
    assert [workers.log(user, rank).count("\n") for rank in (0, 1)] == [1, 1]
    user.allow(STEPS)
    status = user.wait()
    assert (status["state"], status["checkpoints"], status["allocations"]) == ("completed", 1, 1)
    assert (
        workers.log(user, 0) == workers.log(user, 1) and workers.log(user, 0).count("\n") == STEPS
    )


def test_damage_to_one_ranks_part_takes_all_back(user):
    submit_savers(user)
    user("checkpoint", "job")
    advance(user, 3, 2)
    user("pause", "job")
    os.truncate(user.job_dir() / "workers/1/checkpoints/00000002.manifest", 9)
    user("verify", "job", status=70)
    user.allow(1)
    user("resume", "job")
    user.until(lambda: [each["number"] for each in user.events("restored")].count(1) == 2, "it")
    assert [workers.log(user, rank).count("\n") for rank in (0, 1)] == [1, 1]
    assert [each["state"] for each in user.checkpoints()] == ["good", "bad"]


EXAMPLES = {
    "xgboost": ("workers-xgboost", "worker.py", 220, "model:"),
    "torch": ("workers-pytorch", "train.py", 400, "weights:"),
}


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("library", "engine"),
    [
        pytest.param("xgboost", "criu", marks=pytest.mark.needs("xgboost", "criu")),
        pytest.param("torch", "criu", marks=pytest.mark.needs("torch", "criu")),
        pytest.param("torch", "signal", marks=pytest.mark.needs("torch")),
    ],
)
def test_a_real_collective_killed_three_times_ends_as_an_undisturbed_one(user, library, engine):
    example, script, steps, result = EXAMPLES[library]
    user.copy_example(example)
    paced = workers.PacedExample(user, script, steps, stretches=5)
    settings = [f"command=[{', '.join(paced.command)}]", f"engine={engine}"]
    settings += ["walltime=1h", "checkpoint={every: never, rehearse: never}", "scheduler=local"]
    options = [f"--set={each}" for each in settings]
    user("submit", "job.yaml", "--name=job", *options)
    for kills in range(3):
        paced.advance()
        if kills:
            user("checkpoint", "job")
            paced.advance()
        runs = len(user.events("started") + user.events("restored"))
        workers.kill(user, kills % 2)
        user.until(
            lambda n=runs: len(user.events("started") + user.events("restored")) > n, "a recovery"
        )
    status = paced.finish()
    assert (status["state"], status["allocations"]) == ("completed", 1), user.log()
    assert sum(workers.each(status, "deaths")) == 3
    user("submit", "job.yaml", "--name=calm", *options, "--wait")
    ends = [user.stdout(name).partition(result)[2] for name in ("job", "calm")]
    assert ends[0] == ends[1] != ""
