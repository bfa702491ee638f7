"""Distributed XGBoost on machines with kernels of their own, and its files on NFS."""

import re
from pathlib import Path

import pytest

from support.jobs import EXAMPLES

LOGS = ".ckptorch/job/workers"


@pytest.fixture
def nodes(cluster):
    """All with one kind of CPU, so that any can restore what another has saved."""
    with (
        cluster.node_with_cpu("n3", "SandyBridge") as n3,
        cluster.node_with_cpu("n4", "SandyBridge") as n4,
    ):
        yield *cluster.nodes("n1", "n2"), n3, n4


def rounds(output):
    return len(re.findall(r"(?m)^round ", output))


@pytest.mark.timeout(3600)
def test_xgboost_outlasts_a_death_two_lost_nodes_and_three_allocations(cluster, nodes, job):
    n1, n2, n3, n4 = nodes
    job.write("booster.py", Path(__file__).with_name("programs").joinpath("booster.py").read_text())
    job.write("tracker.py", (EXAMPLES / "workers-xgboost/tracker.py").read_text())
    job.write("enough", "")
    crew = {"count": 2, "nodes": 2, "spare": 1, "recovery": "group", "leader": "python3 tracker.py"}
    job.write_job("python3 booster.py 1000000", workers=crew, resources={"memory": "1000M"})

    def make_progress():
        done = rounds(job.read(f"{LOGS}/0/stdout"))
        job.until(lambda: rounds(job.read(f"{LOGS}/0/stdout")) >= done + 3, "more rounds")

    def after(kind, action):
        earlier = len(job.events(kind))
        action()
        job.wait_for_events(kind, earlier + 1)
        make_progress()

    def lose_during_a_cut(node):
        node.run("pkill -STOP -f 'ckptorch.network.switc[h]'")  # Its part cannot begin to save.
        job.request_checkpoint()
        is_frozen = "ps -o stat= -p $(pgrep -nf 'booste[r].py') | grep -q ^t"
        job.until(lambda: not n1.run(is_frozen, check=False).returncode, "a freeze")
        node.power_off()

    def requeue_onto(*chosen):
        job.only_on(*chosen)
        job.run("scancel --user tester --batch --signal USR1")

    job.only_on(n1, n2, n3)
    after("started", lambda: job.ckptorch("submit job.yaml"))
    after("saved", job.request_checkpoint)
    after("recovered", lambda: n2.run("pkill -KILL -nf 'booste[r].py'"))
    after("recovered", n2.power_off)
    after("restored", lambda: requeue_onto(n1, n3, n4))
    after("recovered", lambda: lose_during_a_cut(n3))
    cluster.head.run("scontrol update PartitionName=normal Nodes=ALL", user="root")
    cluster.nodes("n2")
    after("restored", lambda: requeue_onto(n1, n2, n4))
    job.run("echo yes >enough")
    job.until(lambda: len(job.events("ended")) == 3, "the job's end")

    assert [each["phase"] for each in job.events("ended")] == ["queued", "queued", "completed"]
    second_nodes = [each["hosts"]["part-1"] for each in job.events("placed")]
    assert second_nodes == ["n2", "n2", "n3", "n3", "n4", "n2"], job.log()
    output = job.read(f"{LOGS}/0/stdout")
    plain = job.run(
        f"""mkdir plain; cd plain; touch enough
        export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29400
        python3 ../tracker.py >/dev/null &
        RANK=1 python3 ../booster.py {rounds(output)} >/dev/null &
        RANK=0 python3 ../booster.py {rounds(output)}; wait""",
        on=n1,
        timeout=1200,
    )
    # XGBoost's own first line has the time of day.
    assert output.partition("round")[2] == plain.stdout.partition("round")[2]
    assert "model:" in output
