"""The cuts and recoveries of a group with several parts. Here the parts share one machine."""

import os
import signal
import sys
import time

import psutil
import pytest

from ckptorch.group.placement import place
from ckptorch.record.lease import current_owner
from support import workers
from support.collectives import (
    STEPS,
    advance,
    finish_ring,
    part_process,
    recover_from,
    submit_on_one_node,
)
from support.jobs import program
from support.nodes import prepare_node
from support.store import flip

needs_criu = pytest.mark.needs("criu")
slow = pytest.mark.slow
GIB = 1 << 30


def submit_ring(user, **keys):
    submit_on_one_node(user, program("ring", STEPS), **keys)
    advance(user, 1)


def store_of(user, part):
    return user.job_dir() / f"workers/part-{part}/checkpoints"


def test_a_part_stays_or_takes_an_empty_node_or_shares_the_roomiest():
    sizes, before = dict.fromkeys("abc", GIB), {"a": "n1", "b": "n2", "c": "n3"}
    room = {"n1": 3 * GIB, "n3": 4 * GIB}
    assert place(sizes, {"spare": 0, **room}, before) == before | {"b": "spare"}
    assert place(sizes, room, before) == before | {"b": "n3"}
    assert place(sizes, dict.fromkeys(room, 2 * GIB), before) is None


@slow
@needs_criu
def test_no_byte_is_lost_or_repeated_over_cuts_deaths_and_rehearsals(user):
    submit_ring(user, checkpoint={"rehearse": "always"})
    assert recover_from(user, lambda: workers.kill(user, 0))["number"] is None
    user("checkpoint", "job")
    user.wait_for_events("proven")
    for step in (2, 3):
        advance(user, step)
        recover_from(user, lambda step=step: workers.kill(user, step))
        user.cycle()
    user("verify", "job")
    assert user("logs", "job", "--rank=3").stdout == workers.log(user, 3) != ""
    assert workers.each(finish_ring(user), "deaths") == [1, 0, 1, 1]


@needs_criu
def test_a_part_that_is_captured_late_has_nothing_from_after_the_others_capture(user):
    submit_ring(user)
    late, early = part_process(user, 1, "group.part"), workers.process_of(user, 0)
    late.suspend()  # Its workers and its switch run on.
    asking = user.start("checkpoint", "job")
    user.until(lambda: early.status() == psutil.STATUS_TRACING_STOP, "a freeze")
    time.sleep(1)  # If the other part ran on, it would send hundreds of blocks meanwhile.
    late.resume()
    assert asking.wait() == 0
    recover_from(user, lambda: workers.kill(user, 1))
    advance(user, 2)
    finish_ring(user)


@slow
@needs_criu
def test_a_part_that_cannot_be_stored_leaves_all_running_on_the_earlier_cut(user):
    submit_ring(user, checkpoint={"keep": 1})
    user("checkpoint", "job")
    advance(user, 2)
    store_of(user, 1).chmod(0o500)
    for command in ("checkpoint", "pause"):
        assert "Permission denied" in user(command, "job", status=70).stderr
    store_of(user, 1).chmod(0o700)
    advance(user, 3)
    assert [path.stem for path in store_of(user, 0).glob("*.manifest")] == ["00000001"]
    assert recover_from(user, lambda: workers.kill(user, 1))["number"] == 1
    assert finish_ring(user)["checkpoints"] == 1


@slow
@needs_criu
def test_damage_to_one_part_takes_all_back_to_the_cut_before(user):
    submit_ring(user)
    user("checkpoint", "job")
    advance(user, 2)
    earlier = set(store_of(user, 1).glob("*.pack"))
    user("pause", "job")
    flip(*set(store_of(user, 1).glob("*.pack")) - earlier)
    user("verify", "job", status=70)
    user("resume", "job")
    user.wait_for_events("restored")
    assert [each["state"] for each in user.checkpoints()] == ["good", "bad"]
    finish_ring(user)


@slow
@needs_criu
def test_a_damaged_checkpoint_that_is_in_no_cut_is_not_held_against_the_cut(user):
    submit_ring(user)
    user("pause", "job")
    (store_of(user, 1) / "00000002.manifest").write_bytes(b"left by a node that was lost")
    user("resume", "job")
    user.wait_for_events("restored")
    recover_from(user, lambda: workers.kill(user, 1))
    assert [each["kind"] for each in user.events("setback")] == ["crash"]
    assert [each["state"] for each in user.checkpoints()] == ["good"]
    finish_ring(user)


@needs_criu
@pytest.mark.parametrize(
    ("victim", "cause"),
    [("network.switch", "switch"), pytest.param("group.part", "supervisor", marks=slow)],
)
def test_a_killed_helper_is_recovered_on_its_node(user, victim, cause):
    submit_ring(user)
    user("checkpoint", "job")
    assert cause in recover_from(user, part_process(user, 1, victim).kill)["cause"]
    assert finish_ring(user)["allocations"] == 1


FAILS_WITH_ITS_PEER = """
import os, select, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    peer = socket.create_server(address).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(address): time.sleep(0.02)
print("step 1", flush=True)
while not os.path.exists("end"):
    if select.select([peer], [], [], 0.02)[0] and not os.path.exists("end"): exit(1)
"""


@needs_criu
def test_a_node_that_ends_its_processes_as_at_a_shutdown_does_not_fail_the_job(user):
    submit_on_one_node(user, [sys.executable, "-c", FAILS_WITH_ITS_PEER], count=2)
    advance(user, 1, count=2)
    user("checkpoint", "job")
    supervisor = part_process(user, 1, "group.part")
    supervisor.suspend()  # Until the other part has failed.
    for victim in (supervisor, workers.process_of(user, 1)):
        victim.terminate()
    user.wait_for_events("ended", name="job/workers/part-0")
    supervisor.resume()
    user.until(lambda: user.events("recovered") or user.events("ended"), "a verdict")
    (user.dir / "end").touch()
    assert user.wait()["state"] == "completed"


@slow
@needs_criu
def test_a_part_that_is_stuck_on_its_storage_does_not_hold_up_a_cancel(user):
    submit_ring(user)
    (user.job_dir() / "workers/part-1/journal.log").chmod(0o400)
    user("cancel", "job")
    assert user.wait()["state"] == "cancelled"
    user.wait_for_exit_of_processes()


@slow
@needs_criu
def test_the_last_cut_waits_for_the_storage(user):
    submit_ring(user, walltime="1h")
    user("checkpoint", "job")
    store_of(user, 1).chmod(0o500)
    os.kill(current_owner(user.job_dir()).process.pid, signal.SIGUSR1)
    user.until(lambda: len(user.events("setback", "job/workers/part-1")) > 9, "ten tries")
    store_of(user, 1).chmod(0o700)
    user.wait_for_events("restored")
    assert user.events("ended")[0]["stopped_at"] == 2
    finish_ring(user)


SHARED_FILE = """
import os, time
rank, file = int(os.environ["RANK"]), os.open("all.bin", os.O_WRONLY | os.O_CREAT)
for step in (1, 2):
    while step == 2 and not os.path.exists("go"): time.sleep(0.02)
    os.pwrite(file, str(step).encode(), 2 * rank + step - 1)
    print("step", step, flush=True)
while not os.path.exists("end"): time.sleep(0.02)
"""


@slow
@needs_criu
def test_a_file_that_several_parts_write_in_place_is_asked_about(user):
    submit_on_one_node(user, [sys.executable, "-c", SHARED_FILE], count=2)
    advance(user, 1, count=2)
    user("checkpoint", "job")
    (user.dir / "go").touch()
    advance(user, 2, count=2)
    workers.kill(user, 1)
    status = user.wait()
    assert status["state"] == "paused" and "checkpoint.ignore" in status["reason"]
    (user.dir / "end").touch()
    user("resume", "job", "--set=checkpoint.ignore=all.bin", "--wait")
    assert (user.dir / "all.bin").read_text() == "1212"


@needs_criu
def test_parts_whose_ranks_have_finished_are_in_later_cuts(user):
    command = "echo began; [ $RANK = 3 ] && until [ -e go ]; do sleep 0.05; done; echo ended"
    submit_on_one_node(user, command, leader="until [ -e go ]; do sleep 0.05; done; echo led")
    workers.wait_for_all(user, "ended", 3)
    user.cycle()
    (user.dir / "go").touch()
    assert user.wait()["state"] == "completed"
    assert [workers.log(user, rank) for rank in range(4)] == ["began\nended\n"] * 4
    assert workers.log(user, "leader") == "led\n"


NESTED = """
wait_for() { until [ -e $1 ]; do sleep 0.02; done; }
echo step 1; wait_for go
if [ $RANK = 0 ]; then mkdir a; wait_for a/b; mkdir a/b/c; else wait_for a; mkdir a/b; fi
wait_for a/b/c; echo $RANK >>a/b/c/$RANK; echo step 2; wait_for end
"""


@needs_criu
def test_directories_that_hold_the_files_of_several_parts_are_rolled_back(user):
    submit_on_one_node(user, ["sh", "-ec", NESTED], count=2)
    advance(user, 1, count=2)
    user("checkpoint", "job")
    (user.dir / "go").touch()
    for rank in (0, 1):
        advance(user, 2, count=2)
        (user.dir / "go").unlink()
        recover_from(user, lambda rank=rank: workers.shell_of(user, rank).kill())
        assert not (user.dir / "a").exists()
        (user.dir / "go").touch()
    (user.dir / "end").touch()
    assert user.wait()["state"] == "completed"
    assert [(user.dir / f"a/b/c/{rank}").read_text() for rank in "01"] == ["0\n", "1\n"]


ASK_NAME_SERVER = """
import socket
with socket.socket(type=socket.SOCK_DGRAM) as client:
    client.sendto(b"who?", ("127.0.0.53", 53))
    print(client.recvfrom(99))
"""
NAME_SERVER = """
import socket, subprocess, sys, threading
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.53", 53))
def serve():
    while True: server.sendto(b"me", server.recvfrom(99)[1])
threading.Thread(target=serve, daemon=True).start()
sys.exit(subprocess.call(["setpriv", "--inh-caps=-all", "--ambient-caps=-all", *sys.argv[1:]]))
"""


@needs_criu
def test_members_reach_a_name_server_on_the_nodes_loopback(user):
    (settings := user.root / "resolv.conf").write_text("nameserver 127.0.0.53\n")
    script = f'ip link set lo up; mount --bind {settings} /etc/resolv.conf; exec "$@"'
    user.prefix = ["unshare", "-Ucmn", "--keep-caps", "sh", "-ec", script, "sh"]
    user.prefix += [sys.executable, "-c", NAME_SERVER]
    submit_on_one_node(user, [sys.executable, "-c", ASK_NAME_SERVER], "--wait", count=2)
    assert workers.log(user, 1) == "(b'me', ('127.0.0.53', 53))\n"


@needs_criu
def test_a_ranks_own_failure_is_final(user):
    submit_on_one_node(user, "echo began; [ $RANK = 2 ] || sleep 600; exit 137")
    assert user.wait()["exit_code"] == 137
    assert not user.events("setback")
    user.wait_for_exit_of_processes()


CLOSES_EARLY = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    server = socket.create_server(address)
    connection = server.accept()[0]
    connection.setblocking(False)
    try:
        while True: connection.send(bytes(1 << 16)); time.sleep(0.001)
    except BlockingIOError:
        connection.close()
else:
    while (client := socket.socket()).connect_ex(address): time.sleep(0.02)
print("step 1", flush=True)
while not os.path.exists("go"): time.sleep(0.02)
if os.environ["RANK"] == "1": client.makefile("rb").read()
print("step 2", flush=True)
time.sleep(600)
"""


@needs_criu
def test_no_cut_counts_while_a_closed_connection_has_bytes_to_deliver(user):
    submit_on_one_node(user, [sys.executable, "-c", CLOSES_EARLY], count=2)
    advance(user, 1, count=2)
    assert "not yet accepted or closed" in " ".join(
        user("checkpoint", "job", status=70).stderr.split()
    )
    (user.dir / "go").touch()
    advance(user, 2, count=2)
    user("checkpoint", "job")


@needs_criu
def test_an_rdma_device_is_named_at_the_first_save(user):
    (dev := user.root / "dev").mkdir()
    prepare_node(
        user,
        f"""mount -t tmpfs tmpfs {dev}; mkdir {dev}/shm {dev}/pts {dev}/infiniband
        for name in null zero urandom infiniband/uverbs0; do touch {dev}/$name; done
        for name in null zero urandom; do mount --bind /dev/$name {dev}/$name; done
        mount --rbind {dev} /dev""",
    )
    command = "[ $RANK = 3 ] && exec 3</dev/infiniband/uverbs0; echo step 1; exec sleep 600"
    submit_on_one_node(user, command)
    advance(user, 1)
    message = " ".join(user("checkpoint", "job", status=70).stderr.split())
    assert "/dev/infiniband/uverbs0" in message and "`engine: signal`" in message
    assert user.status()["state"] == "running"


@needs_criu
@pytest.mark.parametrize("kind", ["net", "user"])
def test_without_namespaces_a_node_names_signal(user, kind):
    prepare_node(user, f"echo 0 > /proc/sys/user/max_{kind}_namespaces")
    submit_on_one_node(user, "true")
    status = user.wait()
    assert status["state"] == "failed"
    assert "no network namespaces" in status["reason"] and "`engine: signal`" in status["reason"]


@slow
@pytest.mark.needs("criu", "slurm")
def test_without_network_namespaces_submit_names_signal(slurm_user):
    prepare_node(slurm_user, "echo 0 > /proc/sys/user/max_net_namespaces")
    file = slurm_user.write_job(workers={"count": 2, "nodes": 2, "recovery": "group"})
    message = " ".join(slurm_user("submit", file, status=2).stderr.split())
    assert "no network namespaces" in message and "`engine: signal`" in message
