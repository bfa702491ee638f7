"""A user of an HTCondor pool, with a job that goes on only when the test lets it."""

import shutil
import subprocess
import time

import pytest

from support.jobs import wait_for

MODES = ["shared", "transfer"]

# One step for each allocation that it sees, so that no test depends on speed. It notices a restore
# by the start time of its process.
STEPPER = """\
import hashlib, os, sys, time
steps, start = int(sys.argv[1]), os.getcwd()
value = open("data/seed.txt").read().encode()
table = open("table.txt", "w", buffering=1)
def birth():
    return open("/proc/self/stat").read().split()[21]
for step in range(steps + 1):
    before = birth()
    value = hashlib.sha256(value).digest()
    table.write(f"{step} {value.hex()}\\n")
    with open(os.path.join(start, "data/appended.txt"), "a") as file:
        file.write(f"{step}\\n")
    for variable in {"TMPDIR", "TMP", "TEMP", "HOME"} & os.environ.keys():
        assert os.path.isdir(os.environ[variable]), variable
    print("step", step, value.hex()[:8], flush=True)
    while step < steps and len(sys.argv) > 2 and birth() == before:
        time.sleep(0.1)
print("done", file=sys.stderr)
"""


class CondorUser:
    def __init__(self, user, pool, mode):
        self.user, self.pool, self.mode = user, pool, mode
        user.env.update(pool.env)

    def write_job(self, command, **keys):
        keys = {"scheduler": "htcondor", "profile": f"htcondor-{self.mode}", **keys}
        keys["checkpoint"] = {"every": "never", **keys.get("checkpoint", {})}
        return self.user.write_job(command, **keys)

    def submit(self, command, **keys):
        self.user("submit", self.write_job(command, **keys))

    def submit_stepper(self, steps, **keys):
        """A job that needs `steps` restores. It first runs plainly, for `finish_stepper`."""
        folder, plain = self.user.dir, self.user.root / "plain"
        (folder / "step.py").write_text(STEPPER)
        (folder / "data").mkdir()
        (folder / "data/seed.txt").write_text("seed")
        (folder / "data/appended.txt").write_text("there before\n")
        shutil.copytree(folder, plain)
        command = ["/usr/bin/python3", "step.py", str(steps)]
        self._plain = subprocess.run(command, cwd=plain, capture_output=True, text=True, check=True)
        keys["htcondor"] = {"inputs": ["step.py", "data"], **keys.get("htcondor", {})}
        self.submit([*command, "wait"], **keys)

    def finish_stepper(self):
        status, user = self.wait_for_end(), self.user
        assert status["state"] == "completed", user.log()
        assert user("logs", "job").stdout == self._plain.stdout
        assert user("logs", "job", "--stderr").stdout == self._plain.stderr
        for name in ("table.txt", "data/appended.txt"):
            assert (user.dir / name).read_text() == (user.root / "plain" / name).read_text()
        return status

    @property
    def id(self):
        return self.user.events("queued")[-1]["scheduler_id"]

    def attribute(self, name):
        """Empty once the job has left the queue."""
        return self.pool.run("condor_q", self.id, "-af", name).stdout.strip()

    def wait_for(self, condition, what):
        try:
            return wait_for(condition, what, timeout=150)
        except AssertionError as error:
            queue = self.pool.run("condor_q", "-af", "ClusterId", "JobStatus", "HoldReason").stdout
            start = [path.read_text() for path in self.user.dir.glob(".ckptorch/*/*/start.log")]
            pytest.fail(f"{error}\n{self.user.log()}\n{start}\n{queue}\n{self.pool.logs()}")

    def wait_for_events(self, kind, count=1):
        self.wait_for(lambda: len(self.user.events(kind)) >= count, f"{count} x {kind}")

    def wait_for_output(self, text):
        self.wait_for(lambda: text in self.user.stdout(), repr(text))

    def wait_for_state(self, state):
        self.wait_for(lambda: self.user.status()["state"] == state or time.sleep(1), state)
        return self.user.status()

    def wait_for_end(self):
        """The job's status, once it has left the queue."""
        self.wait_for(lambda: not self.attribute("JobStatus") or time.sleep(0.5), "an empty queue")
        return self.user.status()


def only(mode):
    return pytest.mark.parametrize("condor", [mode], indirect=True)


@pytest.fixture(params=MODES)
def condor(request, user, condor_pool):
    """In each mode, unless the test is marked with `only`."""
    yield CondorUser(user, condor_pool, request.param)
    condor_pool.run("condor_rm", "-all", check=False)
    condor_pool.set_up_nodes("")
