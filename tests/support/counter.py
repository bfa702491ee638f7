"""The fixture `counter`: a tiny job that a test moves on step by step."""

import pytest


class Counter:
    """A shell job that prints one number for each step that it is allowed."""

    COMMAND = (
        'for n in 1 2 3 4; do until read g < gate && [ "$g" -ge $n ]; do sleep 0.05; done; '
        'echo "count $n"; done'
    )
    OUTPUT = "count 1\ncount 2\ncount 3\ncount 4\n"

    def __init__(self, user):
        self.user = user
        self.allow(1)

    def allow(self, steps):
        self.user.allow(f"{steps}\n")

    def submit(self, engine="criu", name="job", **keys):
        keys["checkpoint"] = {"every": "never", **keys.get("checkpoint", {})}
        self.user.submit(self.COMMAND, name, engine=engine, **keys)
        self.user.wait_for_output("count 1", name)

    def save_at(self, step):
        self.allow(step)
        self.user.wait_for_output(f"count {step}")
        self.user("checkpoint", "job")

    def finish(self, name="job"):
        self.allow(4)
        status = self.user.wait(name)
        assert (status["state"], self.user.stdout(name)) == ("completed", self.OUTPUT), status
        return status


@pytest.fixture
def counter(user):
    return Counter(user)
