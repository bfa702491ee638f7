"""Real sweeps of real jobs."""

import csv
import json
import math
import os
import signal
import subprocess
import sys

import pytest

from ckptorch.record.lease import current_owner

pytestmark = pytest.mark.needs("criu")
ASHA = {"name": "asha", "min_steps": 2, "max_steps": 18, "eta": 3}


def states(status):
    return {each["params"]["x"]: each["state"] for each in status["trials"]}


def assert_no_step_repeats(sweeper, status):
    for each in status["trials"]:
        steps = [step for step, _ in sweeper.trace(each["id"])]
        assert steps == list(range(1, len(steps) + 1))


def test_every_trial_is_an_ordinary_job_with_its_own_exit_status(user, sweeper):
    command = "echo step=1 loss={x}; [ {x} != 1 ] || exit 3"
    status = sweeper.run([2, 1, "nan", 5], job={"command": command})
    assert states(status) == {2: "completed", 1: "failed", "nan": "completed", 5: "completed"}
    assert (status["best"]["id"], status["best"]["value"]) == ("job-000", 2)
    assert user.status("job-001")["exit_code"] == status["trials"][1]["exit_code"] == 3
    assert user("logs", "job-003").stdout == "step=1 loss=5\n"
    sweep_log = user("status", "job.yaml").stdout
    assert sweep_log.index("job-000") < sweep_log.index("job-003")
    rows = list(csv.DictReader(user("export", "job").stdout.splitlines()))
    assert [(row["x"], row["value"]) for row in rows[2:]] == [("nan", ""), ("5", "5.0")]
    user("rm", "job")
    assert not os.listdir(user.dir / ".ckptorch")


def test_median_stops_the_poor_trial_which_keeps_its_metrics(user, sweeper):
    quick = {
        "command": "for n in $(seq 600); do echo step=$n loss={x}; [ {x} != 9 ] || sleep 1; done"
    }
    status = sweeper.run([3, 2, 1, 9], job=quick, policy={"name": "median", "grace_steps": 2})
    assert states(status) == {3: "completed", 2: "completed", 1: "completed", 9: "stopped"}
    stopped = status["trials"][3]
    assert stopped["step"] >= 2 and stopped["value"] == 9
    assert user.status(stopped["id"])["state"] == "stopped"


def test_asha_promotes_from_checkpoints_and_removes_the_rest(user, sweeper, engine):
    status = sweeper.run([1, 4, 2, 6, 5, 3], 18, 0.3, job={"engine": engine}, policy=ASHA)
    best = status["best"]
    assert (best["params"], best["state"], best["step"]) == ({"x": 1}, "completed", 18)
    assert best["restores"] >= 1
    assert {states(status)[x] for x in (3, 4, 5, 6)} <= {"stopped", "completed"}
    assert "stopped" in states(status).values()
    assert_no_step_repeats(sweeper, status)
    assert not list(user.dir.glob(".ckptorch/*/checkpoints/*"))
    page = user("report", "job", "-o", "-").stdout
    assert page.count("<polyline") == 6 and "Rungs" in page


def test_a_controller_that_is_killed_loses_and_doubles_no_trial(user, sweeper):
    user("sweep", sweeper.write([5, 4, 1, 2, 3, 6], 18, 0.15, policy=ASHA))
    for trial in ("job-000", "job-002", "job-003"):
        user.until(user.job_dir(trial).exists, trial)
        owner = user.until(lambda: current_owner(user.job_dir()), "a controller")
        os.kill(owner.process.pid, signal.SIGKILL)
        user.until(lambda old=owner: current_owner(user.job_dir()) != old, "its end")
    user.until(user.job_dir("job-004").exists, "a fifth trial")
    user.lose_node()
    assert "another sweep" in user("sweep", "job.yaml", "--set", "seed=1", status=2).stderr
    user("sweep", "job.yaml")
    user.until(user.job_dir("job-005").exists, "the last trial")
    for command in ("pause", "cancel"):
        user(command, "job")
        assert not {"running", "queued"} & set(states(user.status()).values())
        user("resume", "job")
    status = user.wait()
    assert (status["state"], status["best"]["params"]) == ("completed", {"x": 1}), user.log()
    assert list(states(status)) == [5, 4, 1, 2, 3, 6]
    assert set(states(status).values()) <= {"completed", "stopped"}
    assert_no_step_repeats(sweeper, status)


@pytest.mark.parametrize("engine", ["criu", "signal"])
def test_a_clone_neither_repeats_nor_skips_a_step(user, sweeper, engine):
    steps, policy = 24, {"name": "pbt", "interval": 6, "max_steps": 24}
    space = {"x": {"uniform": [1, 100]}}
    job = {"engine": engine}
    status = sweeper.run([], steps, 0.2, job=job, space=space, policy=policy, trials=4, parallel=4)
    trials = {each["id"]: each for each in status["trials"]}
    clones = [each for each in trials.values() if each["parent"] and each["state"] == "completed"]
    assert clones and [each["state"] for each in trials.values()].count("completed") == 4
    for clone in clones:
        line = [clone]
        while line[0]["parent"]:
            line.insert(0, trials[line[0]["parent"]])
        if engine == "criu":  # It has its founder's name in memory, and its own folder.
            path = user.dir / "job-trials" / clone["id"] / f"{line[0]['id']}.history"
            trace = path.with_suffix(".trace").read_text().splitlines()
            assert [int(each.split()[0]) for each in trace] == list(range(1, steps + 1))
        else:
            path = user.dir / f"{clone['id']}.history"
        history = json.loads(path.read_text())
        assert len(history) == steps
        for step, x in enumerate(history, 1):
            # The step that the checkpoint cut into may have read the old value.
            owners = [
                [t for t in line if (t["cloned_at"] or -1) + lag < step][-1] for lag in (0, 1)
            ]
            assert x in {each["params"]["x"] for each in owners[: 1 + (engine == "criu")]}
        curve = sweeper.export()["curves"][clone["id"]]
        assert curve == [[n, sum(history[:n]) / n] for n in range(1, steps + 1)]
    assert sweeper.export()["schedule"][-1]["id"] == status["best"]["id"]
    assert "Lineage" in user("report", "job", "-o", "-").stdout


def test_a_file_that_clones_would_share_is_named(user, sweeper):
    (user.dir / "log").touch()
    loop = "for n in $(seq 600); do echo step=$n loss={x} | tee -a log; sleep 0.1; done"
    status = sweeper.run([1, 2], job={"command": loop}, policy="pbt", status=70)
    assert f"writes to {user.dir}/log" in status["reason"]
    assert set(states(status).values()) <= {"paused"}
    assert "a change of x has no effect" in status["warnings"][0]


def test_a_result_that_trials_write_over_at_their_end_is_named(user, sweeper):
    (user.dir / "model").touch()
    job = {"command": "echo step=1 loss=1; echo $CKPTORCH_TRIAL >model"}
    status = sweeper.run([1, 2], job=job, policy={"name": "pbt", "interval": 5})
    assert f"writes to {user.dir}/model" in status["warnings"][0]


def test_pbt_outlives_a_node_that_is_lost_just_before_a_round(user, sweeper):
    command = "until [ -e $ROOT/go ]; do sleep 0.05; done; echo step=1 loss={x}; "
    command += "until [ -e $ROOT/end ]; do sleep 0.05; done; echo step=2 loss={x}"
    job = {"command": command, "engine": "signal", "env": {"ROOT": str(user.dir)}}
    user("sweep", sweeper.write([1, 2], job=job, policy={"name": "pbt", "max_steps": 2}))
    for trial in ("job-000", "job-001"):
        user.wait_for_events("started", name=trial)
    os.kill(current_owner(user.job_dir()).process.pid, signal.SIGSTOP)
    (user.dir / "go").touch()
    for trial in ("job-000", "job-001"):
        user.wait_for_output("step=1", trial)
    user.lose_node()
    (user.dir / "end").touch()
    user("resume", "job", "--wait")
    status = user.status()
    assert [each["step"] for each in status["trials"]] == [2, 2]
    assert "stopped unsaved" in status["warnings"][0]


def test_a_metric_file_of_an_earlier_sweep_is_not_read(user, sweeper):
    (user.dir / "job-000.log").write_text("loss=-1\nloss=-2\n")
    job, metric = {"command": "echo loss={x} >>{id}.log"}, {"name": "loss", "file": "{id}.log"}
    best = sweeper.run([5], job=job, metric=metric)["best"]
    assert (best["step"], best["value"]) == (1, 5)
    assert [path.read_text() for path in user.dir.glob("job-000.log.*")] == ["loss=-1\nloss=-2\n"]


def test_a_sweep_whose_first_trials_fail_can_be_resumed(user, sweeper):
    job = {"command": "[ {x} = 4 ] && echo step=1 loss={x}"}
    assert "all failed" in sweeper.run([1, 2, 3, 4], job=job, parallel=1, status=70)["reason"]
    user("resume", "job", "--wait")
    assert user.status()["best"]["value"] == 4


def test_a_scheduler_that_will_never_take_a_trial_ends_the_sweep(user, sweeper):
    (user.dir / "htcondor2.py").write_text("raise ImportError('broken bindings')")
    user.env.update(CONDOR_CONFIG="ONLY_ENV", PYTHONPATH=str(user.dir))
    user(
        "sweep", sweeper.write([1], job={"scheduler": "htcondor", "htcondor": {"transfer": False}})
    )
    status = user.wait()
    assert status["state"] == "failed" and "broken bindings" in status["reason"]


def test_a_sweep_fails_if_ckptorch_gave_up_on_every_trial(sweeper):
    job = {"command": "echo step=1 loss=1; kill -9 $$", "workers": {"count": 1}}
    sweeper.run([1], job=job | {"limits": {"retries": 0}}, status=70)


def test_a_metric_that_never_appears_ends_the_sweep_early(user, sweeper):
    status = sweeper.run(list(range(20)), job={"command": "echo step=1 los=3"}, status=70)
    assert "'loss'" in status["reason"] and "los=3" in status["reason"]
    assert len(status["trials"]) < 20


def test_buffered_output_and_metric_files_are_read_live(user, sweeper):
    (user.dir / "a.c").write_text(
        '#include <stdio.h>\n#include <unistd.h>\nint main() { puts("step=2 loss=1"); pause(); }'
    )
    subprocess.run(["gcc", "a.c"], cwd=user.dir, check=True)
    status = sweeper.run([1], job={"command": "./a.out"}, policy={"max_steps": 1})
    assert (status["best"]["step"], status["best"]["state"]) == (2, "stopped")
    user("rm", "job")
    job = {"command": """echo '{"acc": {x}}' > {id}.json"""}
    status = sweeper.run(
        [1, 3], job=job, metric={"name": "acc", "goal": "max", "file": "{id}.json"}
    )
    assert (status["best"]["step"], status["best"]["value"]) == (1, 3)


def test_somebody_elses_job_is_not_taken_for_a_trial(user, sweeper):
    user("run", "--name", "job-000", "--", "echo", "mine")
    assert "is in the way" in sweeper.run([1], status=70)["reason"]
    user("rm", "job")
    assert user.stdout("job-000") == "mine\n"


@pytest.mark.slow
@pytest.mark.needs("optuna")
def test_tpe_closes_in_on_the_optimum(sweeper):
    code = "import sys; print('step=1 loss =', abs(float(sys.argv[1]) - 30))"
    job = {"command": [sys.executable, "-S", "-c", code, "{x}"]}
    space = {"x": {"uniform": [0, 100]}, "kind": {"choice": ["a", "b"]}}
    status = sweeper.run([], job=job, space=space, sampler="tpe", trials=30, parallel=1)
    losses = [each["value"] for each in status["trials"]]
    assert math.fsum(losses[20:]) < math.fsum(losses[:10]) * 0.7


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.needs("torch")
def test_the_pytorch_example(user):
    user.copy_example("sweep-pytorch")
    user("sweep", "sweep.yaml", "--wait")
    status = user.status("population")
    done = [each for each in status["trials"] if each["state"] == "completed"]
    assert [each["step"] for each in done] == [18] * 4
    assert any(each["parent"] for each in done)
    assert (
        len({(user.dir / "population-trials" / t["id"] / "model.pt").read_bytes() for t in done})
        == 4
    )


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.needs("xgboost")
@pytest.mark.parametrize("scheduler", ["local", "slurm"])
def test_the_xgboost_example(request, scheduler):
    user = request.getfixturevalue("user" if scheduler == "local" else "slurm_user")
    user.copy_example("sweep-xgboost")
    where = (f"--set={part}.scheduler={scheduler}" for part in ("job", "controller"))
    user("sweep", "sweep.yaml", *where, "--set=controller.walltime=20s", "--set=trials=4", "--wait")
    status = user.status("boost")
    best = status["best"]
    assert (status["scheduler"], user.status(best["id"])["scheduler"]) == (scheduler, scheduler)
    finished = next(each for each in status["trials"] if each["state"] == "completed")
    assert any(each["restores"] for each in status["trials"])
    command = [sys.executable, "boost.py", "810", *map(str, finished["params"].values())]
    assert user.stdout(finished["id"]) == subprocess.check_output(command, cwd=user.dir, text=True)


def test_a_reordered_grid_is_another_sweep(user, sweeper):
    space = {"x": {"grid": [1, 2]}, "y": {"grid": [3, 4]}}
    user("sweep", sweeper.write([], pause_s=60, space=space))
    # Until it has begun, a sweep may still change.
    user.until(lambda: user.status()["trials"], "a trial")
    user("cancel", "job")
    reordered = sweeper.write([], pause_s=60, space=dict(reversed(space.items())))
    assert "another sweep" in user("sweep", reordered, status=2).stderr
