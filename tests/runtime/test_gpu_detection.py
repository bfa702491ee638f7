"""No GPU takes part in these tests: they show only that the signs of one are noticed."""

import pytest


@pytest.mark.parametrize("name", ["auto", "criu", "dmtcp"])
def test_job_that_asks_for_a_gpu_is_refused_at_submission(user, name):
    file = user.write_job("true", engine=name, resources={"gpus": 1})
    message = " ".join(user("submit", file, status=2).stderr.split())
    assert "resources.gpus is 1" in message
    assert message.count("engine: signal") == 1
    assert not user.job_dir().exists()


def test_gpu_that_only_the_allocation_shows_fails_the_job_before_it_starts(user):
    user.submit("touch ran", setup="export CUDA_VISIBLE_DEVICES=0")
    status = user.wait()
    assert status["state"] == "failed"
    assert "CUDA_VISIBLE_DEVICES=0" in status["reason"]
    assert not (user.dir / "ran").exists()


def test_hidden_gpu_is_no_obstacle(user, engine):
    user.env["CUDA_VISIBLE_DEVICES"] = "0"
    user("run", user.write_job("true", engine=engine, env={"CUDA_VISIBLE_DEVICES": ""}))


def test_signal_engine_takes_a_gpu_job(user):
    user("run", user.write_job("true", engine="signal", resources={"gpus": 1}))


@pytest.mark.needs("criu")
def test_open_gpu_device_ends_the_job(user):
    # A plain file of that name, in a /dev of the job's own.
    script = "mount -t tmpfs none /dev && exec sleep 3600 3> /dev/nvidia0"
    user.submit(["unshare", "-Urm", "sh", "-c", script], engine="criu")
    status = user.wait()
    assert status["state"] == "failed"
    assert "it has opened /dev/nvidia0" in status["reason"]
    assert "engine: signal" in status["reason"]
