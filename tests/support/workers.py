"""Looking at a job's workers, and killing them."""

import subprocess
import sys
from contextlib import suppress

import psutil

from support.jobs import PROGRAMS


def log(user, rank, name="job"):
    path = user.job_dir(name) / "workers" / str(rank) / "stdout"
    return path.read_text() if path.exists() else ""


def wait_for_all(user, text, count, name="job"):
    user.until(lambda: all(text in log(user, rank, name) for rank in range(count)), repr(text))


def process_of(user, rank):
    """The worker's own program. An engine's helpers have its variables too, but no preload."""
    for process in user.processes():
        with suppress(psutil.Error):
            env, is_wrapper = process.environ(), process.name().endswith(("launcher", "sh"))
            if env.get("RANK") == str(rank) and "LD_PRELOAD" in env and not is_wrapper:
                return process
    return None


def shell_of(user, rank):
    """For a worker whose command is a shell."""
    for process in user.processes():
        with suppress(psutil.Error):
            if process.environ().get("RANK") == str(rank) and process.name() == "sh":
                return process
    return None


def kill(user, rank):
    """Returns once the death is on record."""
    deaths = len(user.events("setback"))
    user.until(lambda: process_of(user, rank), f"worker {rank}").kill()
    user.wait_for_events("setback", deaths + 1)


def each(status, field):
    return [worker[field] for worker in status["workers"]]


def start_plainly(user, command, leader, nodes):
    """Without ckptorch, a rank on each of these nodes of the user's cluster. The leader is last."""
    shared = {"WORLD_SIZE": str(len(nodes)), "MASTER_ADDR": user.cluster.address(nodes[0])}
    shared |= {"MASTER_PORT": "29400", "GLOO_SOCKET_IFNAME": "eth0"}
    members = [(node, command, {"RANK": str(rank)}) for rank, node in enumerate(nodes)]
    return [
        subprocess.Popen(
            [*user.cluster.prefix(node), *argv],
            cwd=user.dir,
            env=user.env | shared | own,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, argv, own in members + [(nodes[0], leader, {})] * bool(leader)
    ]


def run_plainly(user, command, leader, nodes):
    """Each rank's output."""
    outputs = [each.communicate()[0] for each in start_plainly(user, command, leader, nodes)]
    return outputs[: len(nodes)]


class PacedExample:
    """An example that cannot end before `finish`. `advance` may be called `stretches` times."""

    def __init__(self, user, script, steps, stretches):
        arguments = PROGRAMS / "paced.py", steps // (stretches + 1), script, steps
        self.command = [sys.executable, *map(str, arguments)]
        self._user, self._left = user, list(range(stretches + 2))

    def advance(self):
        """Returns while it runs on, unless it is much faster than the test."""
        lines = self._user.stdout().count("\n")
        (self._user.dir / f"go-{self._left.pop(0)}").touch()
        self._user.until(lambda: self._user.stdout().count("\n") >= lines + 3, "more output")

    def finish(self):
        for number in self._left:
            (self._user.dir / f"go-{number}").touch()
        return self._user.wait()
