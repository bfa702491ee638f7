"""A trial restore proves a checkpoint, or finds early that it is worthless."""

import sys

import pytest

from support.jobs import wait_for
from support.nodes import UNSAVABLE

pytestmark = pytest.mark.needs("criu")

REHEARSE = {"rehearse": "always"}


def test_rehearsal_proves_a_checkpoint_without_touching_real_files(user, engine):
    loop = "n=0; until [ -e go ]; do n=$((n+1)); echo $n >> log; echo $n; sleep 0.05; done"
    user.submit(loop, engine=engine, checkpoint=REHEARSE)
    user.wait_for_output("2\n")
    user("checkpoint", "job")
    user.wait_for_events("proven")
    (user.dir / "go").touch()
    status = user.wait()
    assert (status["state"], status["restores"], status["proven"]) == ("completed", 0, True)
    numbers = user.stdout().split()
    assert numbers == (user.dir / "log").read_text().split()
    assert numbers == [str(n + 1) for n in range(len(numbers))]


def test_job_that_ends_during_a_rehearsal_leaves_nothing(user, counter):
    counter.submit(checkpoint=REHEARSE)
    counter.save_at(1)
    wait_for(lambda: (user.scratch() / "sandbox").exists() or user.events("proven"))
    counter.finish()
    user.wait_for_exit_of_processes()
    assert not user.scratch().exists()


def test_checkpoint_that_cannot_be_restored_is_reported_at_once(user):
    # The checkpoint holds a descriptor for a file that somebody else then deletes.
    (user.dir / "input").touch()
    user.submit("exec 3< input; echo ready; sleep 600", engine="criu", checkpoint=REHEARSE)
    user.wait_for_output("ready")
    user("checkpoint", "job")
    (user.dir / "input").unlink()
    user.wait_for_events("setback")
    warning = wait_for(lambda: user.status()["warnings"])[0]
    assert "trial restore failed" in warning
    assert "input" in warning
    assert user.status()["state"] == "running"


@pytest.mark.needs("dmtcp")
def test_auto_starts_again_on_the_other_engine(user):
    waiting = "print('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"
    user.submit([sys.executable, "-c", f"import os, time; {UNSAVABLE}; {waiting}"])
    user.wait_for_output("ready")
    user("checkpoint", "job", status=70)
    user.wait_for_events("started", 2)
    (user.dir / "go").touch()
    status = user.wait()
    assert (status["state"], status["engine"], user.stdout()) == ("completed", "dmtcp", "ready\n")


@pytest.mark.needs("dmtcp")
def test_without_namespaces_dmtcp_is_chosen_and_checkpoints_are_called_unproven(user, counter):
    user.lose_namespaces()
    user.env["XDG_CACHE_HOME"] = str(user.root / "cache")
    counter.submit("auto", checkpoint=REHEARSE)
    counter.save_at(2)
    assert "unproven" in wait_for(lambda: user.status()["warnings"])[0]
    user.cycle()
    user.cycle()
    status = counter.finish()
    assert status["engine"] == "dmtcp"
    assert "namespaces" in status["engine_reason"]
    user.wait_for_exit_of_processes()


def test_newest_proven_checkpoint_outlives_retention(user, counter):
    counter.submit(checkpoint={"keep": 1})
    user.cycle()
    for step in (1, 2, 3):
        counter.save_at(step)
    user("pause", "job")
    kept = [(each["number"], each["proven"]) for each in user.checkpoints()]
    assert kept == [(1, True), (5, False)]
