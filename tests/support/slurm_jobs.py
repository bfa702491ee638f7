"""A user of a SLURM cluster, whose job takes a step only when the test allows it."""

import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from ckptorch.sdk.scheduler import shown_id
from support.jobs import User, program, wait_for

STEPS = 12
COMMAND = program("grower", STEPS)
STATUS = 7


@functools.cache
def uninterrupted_output():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "gate").write_text(str(STEPS))
        return subprocess.run(COMMAND, cwd=directory, capture_output=True, text=True).stdout


def pretend_pyslurm(directory, version, code):
    """Whoever has `directory` on PYTHONPATH finds this in place of a real pyslurm."""
    info = directory / f"pyslurm-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: pyslurm\nVersion: {version}\n")
    (directory / "pyslurm.py").write_text(code)
    return str(directory)


class SlurmUser(User):
    """Uses SLURM's command-line tools, even where pyslurm is installed."""

    def __init__(self, root, cluster):
        root.mkdir()
        super().__init__(root)
        self.cluster = cluster
        self._tools = root / "bin"
        self._tools.mkdir()
        self.env.update(cluster.env, PATH=f"{self._tools}:{self.env['PATH']}")
        self.env["PYTHONPATH"] = pretend_pyslurm(root / "other-pyslurm", "1.0", "raise SystemExit")
        self.allow(1)

    def write_job(self, command=COMMAND, name="job", **keys):
        keys["checkpoint"] = {"every": "never", **keys.get("checkpoint", {})}
        return super().write_job(command, name, **{"scheduler": "slurm", "engine": "criu", **keys})

    def begin(self, *options, partition=None, time_min=None, **keys):
        """Submit the job, and wait until it has taken its first step."""
        slurm = {"options": options, "partition": partition, "time_min": time_min}
        self("submit", self.write_job(slurm=slurm, **keys))
        self.step_to(1)

    def sbatch(self, text, *options, arguments=()):
        (self.dir / "own.sh").write_text(text)
        argv = [*self.prefix, "sbatch", "--parsable", *options, "own.sh", *arguments]
        return subprocess.check_output(argv, cwd=self.dir, env=self.env, text=True).strip()

    def wrap(self, tool, lines):
        """Put a script in front of a tool. It finds the real one in $real."""
        (self._tools / tool).write_text(f"#!/bin/bash\nreal={shutil.which(tool)}\n{lines}\n")
        (self._tools / tool).chmod(0o755)

    def lack(self, *tools):
        """Leave this user with every program on PATH but these."""
        for directory in map(Path, self.env["PATH"].split(":")[1:]):
            for path in directory.glob("*"):
                if path.name not in tools and not os.path.lexists(self._tools / path.name):
                    (self._tools / path.name).symlink_to(path)
        self.env["PATH"] = str(self._tools)

    def id(self, name="job"):
        events = self.events("queued", name) + self.events("began", name)
        return shown_id(max(events, key=lambda event: event["at"])["scheduler_id"])

    def field(self, field, name="job"):
        """What squeue says about the job."""
        selection = ("-h", "-t", "all", "-r", "-j", self.id(name))
        return self.cluster.run("squeue", *selection, "-O", f"{field}:").stdout.strip()

    def until(self, condition, what):
        try:
            return wait_for(condition, what)
        except AssertionError as error:
            queue = self.cluster.run("squeue", "-t", "all", check=False).stdout
            pytest.fail(f"{error}\n{self.log()}\n{queue}\n{self.cluster.logs()}")

    def step_to(self, steps, name="job"):
        self.allow(steps)
        self.until(lambda: self.stdout(name).count("\n") >= steps, f"step {steps}")

    def finish(self, name="job"):
        """Let the job end, check it against an uninterrupted run, and return its status."""
        self.allow(STEPS)
        self.until(
            lambda: any(event["exit_code"] is not None for event in self.events("ended", name)),
            "the job's end",
        )
        status = self.status(name)
        assert (self.stdout(name), status["exit_code"]) == (uninterrupted_output(), STATUS)
        return status

    def wait_until_gone(self):
        def is_gone():
            listing = self.cluster.run("squeue", "-h", "-o", "%Z").stdout
            return str(self.dir) not in listing.splitlines()

        self.cluster.wait_until(is_gone, "the job left the queue")

    def _clean_up(self):
        listing = self.cluster.run("squeue", "-h", "-o", "%F %Z", check=False).stdout
        for line in listing.splitlines():
            if line.partition(" ")[2].startswith(str(self.root)):
                self.cluster.run("scancel", line.split()[0], check=False)
        self.lose_node()
        for job in self.dir.glob(".ckptorch/*/job.json"):
            shutil.rmtree(self.scratch(job.parent.name), ignore_errors=True)


def preempt(cluster, node):
    """Take the whole node for a moment."""
    options = ("-p", "high", "-w", node, "--exclusive", "-o", "/dev/null")
    cluster.run("sbatch", *options, "--wrap", "true", cwd="/")


@pytest.fixture
def make_slurm_user(tmp_path, make_slurm_cluster):
    """Each has a folder and a gate of their own. They go before the test's own clusters do."""
    with ExitStack() as stack:

        def make(cluster, folder=None):
            user = SlurmUser(tmp_path / (folder or os.urandom(3).hex()), cluster)
            stack.callback(user._clean_up)
            return user

        yield make


@pytest.fixture
def slurm_user(make_slurm_user, slurm_cluster):
    return make_slurm_user(slurm_cluster)
