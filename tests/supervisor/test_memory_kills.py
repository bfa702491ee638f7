"""The kernel kills a job's program for lack of memory, and leaves its supervisor alive.

An ordinary user has no cgroup to set a limit on. So these tests send the SIGKILL themselves, and
raise the count in a made-up cgroup.
"""

from contextlib import suppress
from functools import partial

import psutil
import pytest

from support import workers
from support.collectives import submit_on_one_node
from support.jobs import program
from support.slurm_jobs import COMMAND, STATUS, STEPS, uninterrupted_output

pytestmark = pytest.mark.needs("criu")


class Kernel:
    def __init__(self, user):
        self._user, self._kills = user, 5  # Those of earlier jobs count for nothing.
        self._events = user.root / "memory.events"
        self._events.write_text("oom_kill 5\n")
        (user.root / "sitecustomize.py").write_text(
            "import pathlib, ckptorch.base.host as host\n"
            f"host._cgroups = lambda _: [pathlib.Path({str(user.root)!r})]\n"
        )
        user.env["PYTHONPATH"] = str(user.root)

    def count(self):
        self._kills += 1
        (self._user.root / "new").write_text(f"oom_kill {self._kills}\n")
        (self._user.root / "new").replace(self._events)

    def kill(self, command):
        self.count()
        for process in self._user.processes():
            with suppress(psutil.NoSuchProcess):
                if process.cmdline() == command:
                    process.kill()


@pytest.fixture
def kernel(user):
    return Kernel(user)


@pytest.mark.slow
def test_one_more_try_and_then_the_command_for_more_memory(user, kernel):
    user.allow(2)
    keys = {"resources": {"memory": "3G"}, "checkpoint": {"every": "never"}}
    user.submit(COMMAND, engine="criu", array="1", **keys)
    user.wait_for_output("\n1 ", "job.1")
    user("checkpoint", "job.1")
    kernel.kill(COMMAND)
    user.wait_for_events("restored", name="job.1")
    kernel.kill(COMMAND)

    status = user.wait("job.1")
    assert (status["state"], status["exit_code"], status["last_checkpoint"]) == ("failed", 137, 1)
    assert "ran out of memory" in status["reason"]
    assert status["next_command"] == "ckptorch resume job.1 --set resources.memory=6G"
    user.allow(STEPS)
    user("resume", "job", "--set", "resources.memory=6G", "--wait", status=STATUS)
    assert user.stdout("job.1") == uninterrupted_output()
    assert "memory" not in user.status("job.1")["reason"]


def test_a_program_that_fails_for_a_killed_child_keeps_its_own_status(user, kernel):
    user.submit("echo up; until [ -e gate ]; do sleep 0.05; done; exit 3", engine="criu")
    user.wait_for_output("up")
    kernel.count()
    user.allow(1)
    said = user("status", "job", "--watch").stdout
    assert "ran out of memory" in said and "ckptorch resume job --set resources.memory=4G" in said
    assert (user.status()["exit_code"], len(user.events("started"))) == (3, 1)


@pytest.mark.parametrize("is_group", [False, True])
def test_a_script_that_hides_the_kill_keeps_its_checkpoints(user, kernel, is_group):
    command = "echo up; until [ -e end ]; do sleep 0.05; done"
    submit = partial(submit_on_one_node, user) if is_group else user.submit
    submit(command, engine="criu", checkpoint={"after_completion": "delete"})
    user.wait_for_output("up")
    user("checkpoint", "job")
    kernel.count()
    (user.dir / "end").touch()
    status = user.wait()
    assert (status["state"], status["next_command"]) == ("completed", None)
    assert "lack of memory" in status["warnings"][-1]
    assert len(user.checkpoints()) == 1


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("engine", "recovery"), [("criu", "worker"), ("criu", "group"), ("signal", "group")]
)
def test_workers_keep_their_checkpoints(user, kernel, engine, recovery):
    user.allow(1)
    for rank in "01":  # Each writes steps.txt, so each has a folder.
        (user.dir / rank).mkdir()
        (user.dir / rank / "gate").symlink_to("../gate")
    command = f"cd $RANK && exec {' '.join(program('stepper', 4))}"
    keys = {"checkpoint": {"every": "never"}, "resources": {"memory": "1G"}}
    user.submit(command, engine=engine, workers={"count": 2, "recovery": recovery}, **keys)
    workers.wait_for_all(user, "step 1", 2)
    user.cycle()
    whose = "job/workers/1" if recovery == "worker" else "job"
    for restores in (1, 2):
        user.wait_for_events("restored", restores, whose)
        kernel.count()
        workers.kill(user, 1)

    status = user.wait()
    assert status["next_command"] == "ckptorch resume job --set resources.memory=2G"
    assert {each["state"] for each in user.checkpoints()} == {"good"}
    user.allow(4)
    user(*status["next_command"].split()[1:], "--wait")
    assert workers.log(user, 0) == workers.log(user, 1)
    assert workers.log(user, 1).count("step") == 4
