"""The tests that every backend must pass, for its author to subclass and run with pytest.

They use the `ckptorch` command as a user would. This module does not import pytest.
"""

import json
import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ckptorch.base.processes import log_tail, python_command, wait_until

__all__ = ["Driver", "EngineContract", "SchedulerContract"]


class Driver:
    """Runs `ckptorch` in `directory`, and adds `keys` to every job file that it writes.

    As a context manager, it cancels the jobs that a failed test leaves behind.
    """

    patience_s = 240.0

    def __init__(
        self, directory: Path, keys: Mapping[str, Any], env: Mapping[str, str] | None = None
    ) -> None:
        self.directory = directory
        self.keys = keys
        # The user's own list of jobs and default settings stay out of the test.
        private = dict.fromkeys(("XDG_STATE_HOME", "XDG_CONFIG_HOME"), str(directory / ".user"))
        self.env = {**(env or os.environ), **private}
        self.env.pop("CKPTORCH_HOME", None)

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        for job in self.directory.glob(".ckptorch/*/job.json"):
            self.run("cancel", str(job.parent), status=None)

    def run(self, *arguments: str, status: int | None = 0) -> "subprocess.CompletedProcess[str]":
        """Checks the command's exit status, unless `status` is None."""
        done = subprocess.run(
            python_command("ckptorch.cli", *arguments),
            cwd=self.directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * self.patience_s,
            check=False,
        )
        problem = f"{arguments} exited with {done.returncode}: {done.stderr}\n{self._logs()}"
        assert status in (None, done.returncode), problem
        return done

    def write_job(self, command: str | list[str], name: str = "job", **keys: Any) -> str:
        """Returns the job file's name."""
        job = {"command": command, **self.keys, **keys}
        (self.directory / f"{name}.yaml").write_text(json.dumps(job))
        return f"{name}.yaml"

    def status(self, name: str = "job") -> Any:
        return json.loads(self.run("status", name, "--json").stdout)

    def output(self, name: str = "job") -> str:
        return self.run("logs", name).stdout

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        came_true = wait_until(condition, self.patience_s, longest_nap=1.0)
        assert came_true, f"Gave up waiting for {what}.\n{self._logs()}"

    def _processes(self) -> list[psutil.Process]:
        """Those that this driver started, known by a path that only they have inherited."""
        own, listed = self.env["XDG_STATE_HOME"], psutil.process_iter(["environ"], ad_value={})
        return [each for each in listed if each.info["environ"].get("XDG_STATE_HOME") == own]

    def _logs(self) -> str:
        logs = self.directory.glob(".ckptorch/*/ckptorch.log")
        return "\n".join(log_tail(path, lines=20) for path in logs)


class SchedulerContract:
    """What holds under every scheduler. A subclass provides the pytest fixture `driver`."""

    def test_a_job_is_requeued_and_controlled_and_ends_once(self, driver: Driver) -> None:
        command = "echo one; echo >>starts; until [ -e go ]; do sleep 0.2; done; echo two; exit 7"
        # A minute is the shortest limit of some schedulers. The margin leaves 2 s of it.
        early = {"margin": "58s", "every": "never", "rehearse": "never"}
        file = driver.write_job(command, walltime="1m", checkpoint=early)
        driver.run("submit", file)
        driver.wait_for(lambda: driver.status()["restores"], "a second allocation")
        assert "already" in driver.run("submit", file, status=2).stderr
        driver.run("pause", "job")
        assert driver.status()["state"] == "paused"
        driver.run("resume", "job")
        driver.run("cancel", "job")
        status = driver.status()
        assert (status["state"], status["scheduler"]) == ("cancelled", driver.keys["scheduler"])
        (driver.directory / "go").touch()
        driver.run("resume", "job", "--wait", status=7)
        assert driver.output() == "one\ntwo\n"
        assert (driver.directory / "starts").read_text() == "\n"

    def test_a_dry_run_shows_the_request_and_makes_no_job(self, driver: Driver) -> None:
        request = driver.run("submit", driver.write_job("true"), "--dry-run").stdout
        assert "ckptorch.allocate" in request
        assert not list(driver.directory.glob(".ckptorch/*"))

    def test_a_command_that_fails_is_not_run_again(self, driver: Driver) -> None:
        # To some schedulers, a batch script's status 99 is a request to run it again.
        driver.run("submit", driver.write_job("echo ran; exit 99"), "--wait", status=99)
        assert (driver.output(), driver.status()["allocations"]) == ("ran\n", 1)

    def test_a_name_stays_text(self, driver: Driver) -> None:
        name = "1st 'fit' $(touch injected) %j"
        driver.run("submit", driver.write_job("echo ran", name), "--wait")
        assert driver.output(name) == "ran\n"
        assert not list(driver.directory.rglob("injected"))

    def test_each_task_of_an_array_runs_once(self, driver: Driver) -> None:
        file = driver.write_job("echo $CKPTORCH_TASK", array="0,1,3")
        driver.run("submit", file, "--wait")
        assert [driver.output(f"job.{task}") for task in (0, 1, 3)] == ["0\n", "1\n", "3\n"]


class EngineContract:
    """What holds under every engine. A subclass provides the pytest fixtures `driver` and `job`.

    `job` runs locally. `job.advance()` waits for more work, and `job.finish()` checks the result.
    """

    def test_a_job_survives_pauses_and_leaves_no_process(self, driver: Driver, job: Any) -> None:
        for _ in range(3):
            job.advance()
            driver.run("pause", "job")
            driver.wait_for(lambda: not driver._processes(), "a paused job's processes to end")
            driver.run("resume", "job")
        job.finish()
        assert (driver.status()["restores"], driver.status()["allocations"]) == (3, 4)
        driver.wait_for(lambda: not driver._processes(), "an ended job's processes to end")

    def test_a_job_survives_a_lost_node_and_a_damaged_save(self, driver: Driver, job: Any) -> None:
        job.advance()
        driver.run("checkpoint", "job")
        driver.run("verify", "job")
        job.advance()
        while victims := driver._processes():  # Stop all first, so that none sees another die.
            for end in [each.suspend for each in victims] + [each.kill for each in victims]:
                with suppress(psutil.NoSuchProcess):
                    end()
        driver.run("resume", "job")
        job.advance()
        driver.run("pause", "job")
        listing = ("checkpoints", "job", "--json")
        for file in map(Path, json.loads(driver.run(*listing).stdout)[-1]["new_files"]):
            file.chmod(0o600)
            file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()[: 1 << 16]))
        assert driver.run("verify", "job", status=None).returncode
        driver.run("resume", "job")
        job.finish()
        states = [each["state"] for each in json.loads(driver.run(*listing).stdout)]
        assert (states, driver.status()["restores"]) == (["good", "bad"], 2)
