"""`recovery: worker`: each recovers alone."""

import os
import signal
import sys

import pytest

from ckptorch.group.member import Member, worker_spec
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.lease import current_owner
from ckptorch.spec.model import JobSpec, Limits, Workers
from support import workers
from support.jobs import IMAGE_ENGINES, program
from support.workloads import stepper_lines

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]
STEPS = 6
OUTPUT = "".join(f"step {step}: {value}\n" for step, value in stepper_lines(STEPS))


def submit(user, count=3, engine="criu", **keys):
    user.allow(1)
    for rank in range(count):  # Each writes steps.txt, so each has a folder.
        (user.dir / str(rank)).mkdir()
        (user.dir / str(rank) / "gate").symlink_to("../gate")
    command = f"cd $RANK && exec {' '.join(program('stepper', STEPS))}"
    keys = {"workers": {"count": count}, "checkpoint": {"every": "never"}, **keys}
    user.submit(command, engine=engine, **keys)
    workers.wait_for_all(user, "step 1", count)


def finish(user, count=3):
    user.allow(STEPS)
    status = user.wait()
    assert status["state"] == "completed", user.log()
    assert [user("logs", "job", "--rank", rank).stdout for rank in range(count)] == [OUTPUT] * count
    assert user("logs", "job").stdout == OUTPUT
    assert len({(user.dir / str(rank) / "steps.txt").read_text() for rank in range(count)}) == 1
    return status


@pytest.mark.parametrize("engine", ["criu", "signal"])
def test_a_killed_worker_is_restored_alone(user, engine):
    submit(user, engine=engine)
    bystander = workers.process_of(user, 0)
    workers.kill(user, 2)  # Before any checkpoint.
    user.allow(2)
    workers.wait_for_all(user, "step 2", 3)
    assert bystander.is_running()
    assert user("checkpoint", "job").stdout == "1\n"
    user("verify", "job")
    user.allow(4)
    workers.wait_for_all(user, "step 4", 3)
    workers.kill(user, 1)
    status = finish(user)
    assert (workers.each(status, "restores"), status["allocations"]) == ([0, 1, 0], 1)
    assert workers.each(status, "deaths") == [0, 1, 1]
    assert workers.each(status, "state") == ["completed"] * 3
    page = user("report", "job", "-o", "-").stdout
    assert "worker 1 died" in page and "worker 2 died" in page


def test_all_save_for_the_deadline_and_the_job_requeues_once(user, engine):
    submit(user, 2, engine)
    user.allow(3)
    workers.wait_for_all(user, "step 3", 2)
    os.kill(current_owner(user.job_dir()).process.pid, signal.SIGUSR1)
    user.wait_for_events("restored")
    status = finish(user, 2)
    assert (status["allocations"], status["checkpoints"]) == (2, 1)
    assert workers.each(status, "restores") == [1, 1]


def test_supervisors_that_die_cost_only_a_restore(user):
    submit(user, 2)
    user("checkpoint", "job")
    os.kill(current_owner(user.job_dir() / "workers/1").process.pid, signal.SIGKILL)
    user.until(lambda: workers.each(user.status(), "restores") == [0, 1], "a restore of worker 1")
    os.kill(current_owner(user.job_dir()).process.pid, signal.SIGKILL)
    user.wait_for_events("restored")
    assert workers.each(finish(user, 2), "restores") == [1, 2]


def test_evictions_before_a_checkpoint_are_not_held_against_a_worker(user, monkeypatch):
    monkeypatch.setenv("CKPTORCH_TEST_USER", str(user.root))
    keys = {"engine": "criu", "limits": Limits(retries=0), "workers": Workers()}
    whole = JobDirectory.create(user.job_dir(), JobSpec("job", "sleep 600", str(user.dir), **keys))
    member = Member(whole, "0", worker_spec(whole, "0", "127.0.0.1"), "node")
    for _ in range(2):
        member.launch("ticket", None)
        user.until(lambda: not member.look() and (member.is_up or not member.is_running), "it")
        assert member.is_up, member.state.reason
        os.kill(current_owner(member.job.path).process.pid, signal.SIGTERM)
        user.until(lambda: not member.look() and not member.is_running, "its end")
    member.close()


def test_an_earlier_checkpoint_can_be_chosen_for_all(user):
    submit(user, 2)
    user("checkpoint", "job")
    user.allow(3)
    workers.wait_for_all(user, "step 3", 2)
    user("pause", "job")
    user.allow(1)
    user("resume", "job", "--from", 1)
    user.wait_for_events("restored")
    assert [workers.log(user, rank).count("\n") for rank in (0, 1)] == [1, 1]
    user("checkpoint", "job")
    assert [each["state"] for each in user.checkpoints()] == ["good", "bad", "good"]
    finish(user, 2)


def test_retries_bound_the_recoveries_and_the_others_are_saved(user):
    submit(user, 2, limits={"retries": 1})
    user("checkpoint", "job")
    workers.kill(user, 1)
    user.until(lambda: workers.each(user.status(), "restores") == [0, 1], "a restore")
    workers.kill(user, 1)
    status = user.wait()
    assert (status["state"], workers.each(status, "state")) == ("failed", ["paused", "failed"])
    assert "Worker 1" in status["reason"] and "limits.retries" in status["reason"]


def test_what_each_member_is_told_and_a_workers_own_failure(user):
    show = "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"
    command = f"{show}; until [ -e $RANK.may ]; do sleep 0.05; done; exit $((RANK * 5))"
    user.submit(command, workers={"count": 2, "leader": f"{show}; touch 0.may; sleep 600"})
    user.until(
        lambda: workers.log(user, 1) and user.status()["workers"][0]["state"] == "completed",
        "rank 0",
    )
    (user.dir / "1.may").touch()
    status = user.wait()
    assert (status["exit_code"], workers.each(status, "state")) == (5, ["completed", "failed"])
    master = (user.job_dir() / "master").read_text()
    logs = [workers.log(user, member) for member in ("leader", 0, 1)]
    assert logs == [f"2 {master}", f"0 0 2 {master}", f"1 1 2 {master}"]


@pytest.mark.parametrize("engine", [*IMAGE_ENGINES, "signal"])
def test_a_death_inside_a_script_is_recovered_but_a_chosen_status_is_final(user, engine):
    script = "[ -e died ] && exit 139; sleep 600 & echo asleep; wait $!; exit $?"
    user.submit(script, engine=engine, workers={"count": 1}, checkpoint={"every": "never"})
    workers.wait_for_all(user, "asleep", 1)
    (user.dir / "died").touch()
    sleeper = user.until(lambda: [p for p in user.processes() if p.name() == "sleep"], "sleep")
    sleeper[0].kill()
    status = user.wait()
    assert (status["exit_code"], workers.each(status, "deaths")) == (139, [1])


CLIENT = """
import os, socket, time
def connect():
    while True:
        try:
            return socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
        except OSError:
            time.sleep(0.05)
link = connect()
print("connected", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
try:
    link.send(b"?")
    answer = link.recv(1)
except OSError:
    answer = b""
if not answer:
    link = connect()
    link.send(b"?")
    answer = link.recv(1)
print(answer.decode())
"""
SERVER = """
import os, socketserver
class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        if self.request.recv(1):
            self.request.send(b"!")
socketserver.ThreadingTCPServer.allow_reuse_address = True
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
socketserver.ThreadingTCPServer(address, Handler).serve_forever()
"""


def test_clients_of_a_leader_reconnect_after_a_restore(user):
    crew = {"count": 2, "leader": [sys.executable, "-c", SERVER]}
    user.submit([sys.executable, "-c", CLIENT], engine="criu", workers=crew)
    workers.wait_for_all(user, "connected", 2)
    user("checkpoint", "job")
    workers.kill(user, 0)
    user.until(lambda: workers.each(user.status(), "restores") == [1, 0], "a restore")
    user.cycle()
    (user.dir / "go").touch()
    workers.wait_for_all(user, "connected\n!\n", 2)


def test_several_nodes_need_a_scheduler_that_has_them(user):
    file = user.write_job("true", workers={"count": 2, "nodes": 2})
    assert "one node at a time" in user("submit", file, status=2).stderr
