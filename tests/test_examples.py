"""The examples, stopped again and again, end as they do when nothing stops them."""

import subprocess
import sys

import pytest

from support.stan_fits import StanCsv

pytestmark = [pytest.mark.slow, pytest.mark.heavy]


def carry(user, command, engine, stops):
    """Stops the job each time that it has printed more, and returns what a plain run prints."""
    (user.root / "plain").mkdir()
    user.submit(command, engine=engine, checkpoint={"every": "never"})
    for _ in range(stops):
        printed = len(user.stdout())
        user.until(lambda size=printed: len(user.stdout()) > size, "more output")
        user.cycle()
    status = user.wait()
    assert (status["state"], status["restores"]) == ("completed", stops), user.log()
    assert not user.events("setback")
    return subprocess.check_output(command, cwd=user.root / "plain", text=True)


def test_cmdstan_writes_the_same_draws(user, engine, stan_command):
    arguments = "num_warmup=200000 num_samples=800000 thin=400 output refresh=10000"
    command = stan_command("eight_schools", arguments)
    user.submit(command, engine=engine, checkpoint={"every": "never"})
    phases = []
    for stop in range(10):
        user.wait_for_output(f" {10000 + 40000 * stop} / 1000000")
        user("pause", "job")
        phases.append(user.stdout().split()[-1])
        user("resume", "job")
        user.wait_for_events("restored", stop + 1)
    assert user.wait()["state"] == "completed"
    assert set(phases) == {"(Warmup)", "(Sampling)"}
    (user.root / "plain").mkdir()
    subprocess.run(command, cwd=user.root / "plain", check=True, capture_output=True)
    draws = StanCsv(user.dir / "output.csv").rows
    assert (draws, len(draws)) == (StanCsv(user.root / "plain/output.csv").rows, 2000)


@pytest.mark.needs("torch", "criu")
def test_pytorch_with_dataloader_workers_gets_criu_and_the_same_weights(user):
    user.copy_example("pytorch")
    expected = carry(user, [sys.executable, str(user.dir / "train.py"), "20"], "auto", 3)
    assert (user.stdout(), user.status()["engine"]) == (expected, "criu")
    assert "weights:" in expected


@pytest.mark.needs("xgboost")
def test_xgboost(user, engine):
    user.copy_example("xgboost")
    expected = carry(user, [sys.executable, "-u", str(user.dir / "boost.py"), "500"], engine, 3)
    assert user.stdout() == expected and "model:" in expected


@pytest.mark.needs("r")
def test_r(user, engine):
    user.copy_example("r")
    expected = carry(user, ["Rscript", str(user.dir / "bootstrap.R"), "9000"], engine, 5)
    assert user.stdout() == expected and "interval" in expected
