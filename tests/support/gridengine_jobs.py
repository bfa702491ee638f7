"""A user of a Grid Engine cluster, whose job takes a step only when the test allows it."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from ckptorch.sdk import shown_id
from support.jobs import User
from support.slurm_jobs import COMMAND, STATUS, STEPS, uninterrupted_output


class GridEngineUser(User):
    def __init__(self, root, cluster):
        super().__init__(root)
        self.cluster = cluster
        self.env.update(cluster.env, PATH=f"{cluster.dir}/bin:{self.env['PATH']}")
        self.allow(1)

    def write_job(self, command=COMMAND, name="job", **keys):
        keys["checkpoint"] = {"every": "never", **keys.get("checkpoint", {})}
        keys = {"scheduler": "gridengine", "engine": "criu", **keys}
        return super().write_job(command, name, **keys)

    def begin(self, **keys):
        """Submit the job, and wait until it has taken its first step."""
        self("submit", self.write_job(**keys))
        self.step_to(1)

    def qsub(self, lines, *options):
        """Submit a script of the user's own. Its output goes to the file `out`."""
        (self.dir / "own.sh").write_text(lines)
        argv = ["qsub", "-terse", "-V", "-cwd", "-S", "/bin/bash", "-j", "y", "-o", "out"]
        subprocess.run([*argv, *options, "own.sh"], cwd=self.dir, env=self.env, check=True)

    def wrap(self, tool, lines):
        """Put a script in place of a tool. It finds the real one in $real."""
        tools = self.root / "bin"
        shutil.copytree(self.cluster.dir / "bin", tools, symlinks=True)
        (tools / tool).write_text(f"#!/bin/bash\nreal={self.cluster.dir}/bin/{tool}\n{lines}\n")
        self.env["PATH"] = f"{tools}:{self.env['PATH']}"

    def id(self, name="job"):
        events = self.events("queued", name) + self.events("began", name)
        return shown_id(max(events, key=lambda event: event["at"])["scheduler_id"])

    def request(self):
        """What qstat says about the job."""
        return self.cluster.run("qstat", "-j", self.id()).stdout

    def step_to(self, steps):
        self.allow(steps)
        self.until(lambda: self.stdout().count("\n") >= steps, f"step {steps}")

    def finish(self):
        """Let the job end, check it against an uninterrupted run, and return its status."""
        self.allow(STEPS)
        status = self.wait()
        assert (self.stdout(), status["exit_code"]) == (uninterrupted_output(), STATUS), self.log()
        return status

    def wait_until_gone(self):
        self.cluster.wait_until(lambda: not self.cluster.run("qstat").stdout, "the queue was empty")


@contextmanager
def user_of(cluster, root):
    """A cluster serves one test at a time, so all that is left in its queue is this user's."""
    user = GridEngineUser(root, cluster)
    try:
        yield user
    finally:
        cluster.delete_jobs()
        user.lose_node()
        for job in user.dir.glob(".ckptorch/*/job.json"):
            shutil.rmtree(user.scratch(job.parent.name), ignore_errors=True)


@pytest.fixture
def gridengine_user(gridengine_cluster, tmp_path):
    with user_of(gridengine_cluster, tmp_path) as user:
        yield user
