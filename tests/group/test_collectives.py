"""`recovery: group` under criu, on nodes with network stacks of their own, under real SLURM."""

import os
import re
import subprocess
import sys

import pytest

from support import workers
from support.collectives import (
    advance,
    cut,
    finish_ring,
    hosts,
    lose_node_during_a_cut,
    part_process,
    recover_from,
    requeue_onto,
    submit_ring,
)
from support.jobs import program
from support.slurm_jobs import preempt
from support.slurm_network import NetworkedSlurmCluster, NetworkedUser

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu", "slurm")]


@pytest.fixture
def user(networked_user):
    return networked_user


def roles(status):
    return {node["host"]: (node["role"], node["ranks"]) for node in status["nodes"]}


def test_a_death_and_a_lost_node_are_recovered_inside_the_allocation(user):
    submit_ring(user, spare=1)
    cut(user)
    advance(user, 2)
    packs = list(user.job_dir().glob("workers/part-*/checkpoints/*.pack"))
    for pack in packs:
        pack.chmod(0)
    assert recover_from(user, lambda: workers.kill(user, 3))["read_store"] == []
    for pack in packs:
        pack.chmod(0o600)
    advance(user, 3)
    assert roles(user.status())["n3"] == ("spare", [])
    cut(user)
    advance(user, 4)
    recover_from(user, lambda: lose_node_during_a_cut(user, 1))
    user.cluster.mark_down("n2")  # Without --no-kill, this would end the job.
    advance(user, 5)
    cut(user)
    status = finish_ring(user)
    assert (status["allocations"], workers.each(status, "deaths")) == (1, [0, 0, 0, 1])
    assert workers.each(status, "host") == ["n1", "n1", "n3", "n3"]
    assert roles(status) == {
        "n1": ("working", [0, 1]),
        "n3": ("working", [2, 3]),
        "n2": ("lost", []),
    }
    assert [each["hosts"] for each in status["cuts"]] == [["n1", "n2"], ["n1", "n2"], ["n1", "n3"]]
    recoveries = [(each["cut"], each["read_store"]) for each in status["recoveries"]]
    assert recoveries == [(1, []), (2, ["n3"])]
    for text in (user("status", "job").stdout, user("report", "job", "-o", "-").stdout):
        assert "worker 3 died" in text and "node n2 was lost" in text and "n1 n3" in text
    user.wait_until_gone()
    assert not [path for node in ("n1", "n3") for path in user.cluster.disk(node).iterdir()]


def test_a_node_that_is_cut_off_stops_before_a_survivor_takes_its_workers(user):
    submit_ring(user)
    cut(user)
    advance(user, 2)
    cut_off = [workers.process_of(user, rank) for rank in (2, 3)]
    user.cluster.unplug("n2")  # It can still write to the job's files.
    user.wait_for_events("setback")
    assert not any(process.is_running() for process in cut_off)
    user.wait_for_events("recovered")
    status = finish_ring(user)
    assert (status["allocations"], roles(status)["n1"]) == (1, ("working", [0, 1, 2, 3]))


def test_it_requeues_only_if_no_room_is_left(tmp_path):
    with NetworkedSlurmCluster("SelectTypeParameters=CR_CPU_Memory", nodes=3) as cluster:
        user = NetworkedUser(tmp_path / "user", cluster)
        submit_ring(user, resources={"memory": "150M"})
        cut(user)
        advance(user, 2)
        cluster.power_off("n2")
        cluster.mark_down("n2")
        user.wait_for_events("restored")
        assert "too little memory" in user.events("ended")[0]["reason"]
        assert (finish_ring(user)["allocations"], hosts(user)) == (2, ["n1", "n3"])


def test_a_survivor_requeues_the_job_if_the_first_node_is_lost(user):
    submit_ring(user)
    cut(user)
    advance(user, 2)
    survivor = workers.process_of(user, 2)
    user.cluster.power_off("n1")
    user.cluster.mark_down("n1")
    user.until(lambda: not survivor.is_running(), "the end of the other workers")
    for lease in (user.job_dir() / "lease").glob("[0-9]*"):
        os.utime(lease, (0, 0))  # As after a minute.
    user.wait_for_events("restored")
    assert (finish_ring(user)["allocations"], hosts(user)) == (2, ["n2", "n3"])
    assert [(each["kind"], each["host"]) for each in user.events("setback")] == [("lost", "n1")]


def test_it_moves_to_other_nodes_and_to_fewer(user):
    submit_ring(user, count=3, nodes=3)
    requeue_onto(user, "n3", "n4", "n5")
    advance(user, 3, count=3)
    user("pause", "job")
    assert (
        "cannot be more than 3" in user("resume", "job", "--set=workers.nodes=4", status=2).stderr
    )
    user.cluster.only_on("n1", "n2")
    user("resume", "job", "--set=workers.nodes=2")
    assert finish_ring(user, count=3)["allocations"] == 3
    assert sorted({*hosts(user)}) == ["n1", "n2"]


def test_a_node_behind_a_firewall_is_avoided_and_costs_no_checkpoint(user):
    submit_ring(user, count=3, nodes=3, limits={"retries": 0})
    user("pause", "job")
    user.cluster.only_on("n1", "n2", "n3")
    user.cluster.block("n2", "n3")
    user("resume", "job")
    user.wait_for_events("setback")
    user.cluster.only_on("n1", "n2", "n3", "n4")
    finish_ring(user, count=3)
    [setback] = user.events("setback")
    assert (setback["kind"], setback["host"]) == ("unfit", "n3")
    assert "n2 cannot connect to n3" in setback["reason"] and "engine: signal" in setback["reason"]
    assert (hosts(user), len(user.events("restored"))) == (["n1", "n2", "n4"], 1)


def test_preemption_is_no_fault_of_a_node_or_a_worker(user):
    submit_ring(user, slurm={"partition": "low"})
    cut(user)
    advance(user, 2)
    preempt(user.cluster, "n2")
    user.wait_for_events("restored")
    assert finish_ring(user)["allocations"] == 2
    assert not user.events("setback")


def test_a_suspended_job_loses_no_node(user):
    submit_ring(user)
    supervisors = [part_process(user, part, "group.part") for part in (0, 1)]
    user.cluster.run("scontrol", "suspend", user.id())
    user.until(lambda: all(each.status() == "stopped" for each in supervisors), "the suspension")
    user.cluster.run("sleep", 12)  # Longer than a node may be silent.
    user.cluster.run("scontrol", "resume", user.id())
    finish_ring(user)
    assert not user.events("setback")


def test_members_reach_other_machines(user):
    command = program("caller", user.cluster.address("head"))
    serve = [*user.cluster.prefix(), *command, "serve"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, env=user.env) as server:
        try:
            assert server.stdout.readline()
            user.submit(command, workers={"count": 2, "nodes": 2, "recovery": "group"})
            advance(user, 1, count=2)
            cut(user)
            advance(user, 2, count=2)
            requeue_onto(user, "n3", "n4")
            assert user.wait()["state"] == "completed"
            assert [int(server.stdout.readline()) for _ in range(2)] == [12_000_000] * 2
        finally:
            server.kill()
    for rank in (0, 1):
        assert workers.log(user, rank).splitlines() == [
            *("download True", "datagram hello", "closed ConnectionRefusedError"),
            *("broken ConnectionResetError", "step 1", "after a cut hello", "step 2"),
            *("after a restore ConnectionResetError", "anew hello"),
        ]


EXAMPLES = {
    "xgboost": ("workers-xgboost", "worker.py", 500, "model:"),
    "torch": ("workers-pytorch", "train.py", 1200, "weights:"),
}


def without_times(output):
    return re.sub(r"\d\d:\d\d:\d\d", "", output)


@pytest.mark.heavy
@pytest.mark.parametrize("library", [pytest.param(n, marks=pytest.mark.needs(n)) for n in EXAMPLES])
def test_a_real_collective_gives_the_model_of_an_uninterrupted_run(user, library):
    """Across three allocations, with a killed worker, a lost node, and one lost during a cut."""
    example, script, steps, result = EXAMPLES[library]
    user.copy_example(example)
    paced = workers.PacedExample(user, script, steps, stretches=9)
    leader = [sys.executable, "tracker.py"] if library == "xgboost" else None

    def lose(fault):
        paced.advance()
        cut(user)
        paced.advance()
        lost = hosts(user)[1]
        recover_from(user, fault)
        user.cluster.power_on(lost)
        paced.advance()

    crew = {"count": 4, "nodes": 2, "recovery": "group", "spare": 1, "leader": leader}
    user.submit(paced.command, workers=crew)
    paced.advance()
    cut(user)
    paced.advance()
    recover_from(user, lambda: workers.kill(user, 2))
    lose(lambda: user.cluster.power_off("n2"))
    requeue_onto(user, "n3", "n4", "n5")
    lose(lambda: lose_node_during_a_cut(user, 1))
    requeue_onto(user, "n2", "n4", "n5")
    status = paced.finish()
    assert (status["state"], status["allocations"]) == ("completed", 3), user.log()
    placements = [" ".join(each["hosts"].values()) for each in user.events("placed")]
    assert placements == ["n1 n2", "n1 n2", "n1 n3", "n3 n4", "n3 n5", "n2 n4"]
    command = [sys.executable, script, str(steps)]
    plain = workers.run_plainly(user, command, leader, ["n1", "n1", "n3", "n3"])
    assert result in plain[0]
    outputs = [workers.log(user, rank) for rank in range(4)]
    assert list(map(without_times, outputs)) == list(map(without_times, plain))
