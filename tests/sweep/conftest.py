import json

import pytest

from support.jobs import program


class Sweeper:
    """Runs a sweep named `job`, by default of tests/programs/learner.py."""

    def __init__(self, user):
        self.user = user

    def write(self, values, steps=9, pause_s=0.1, job=(), **keys):
        command = program("learner", steps, pause_s)
        own = {"command": command, "scheduler": "local", "checkpoint": {"rehearse": "never"}}
        keys = {
            "job": own | dict(job),
            "space": {"x": {"grid": values}},
            "metric": {"name": "loss", "step": "step"},
            "parallel": 2,
            **keys,
        }
        (self.user.dir / "job.yaml").write_text(json.dumps(keys))
        return "job.yaml"

    def run(self, *arguments, status=0, **keys):
        self.user("sweep", self.write(*arguments, **keys), "--wait", status=status)
        return self.user.status()

    def trace(self, trial):
        """The steps that it took, each with the value that it took it with."""
        lines = (self.user.dir / f"{trial}.trace").read_text().splitlines()
        return [tuple(map(json.loads, line.split())) for line in lines]

    def export(self):
        return json.loads(self.user("export", "job", "--json").stdout)


@pytest.fixture
def sweeper(user):
    return Sweeper(user)
