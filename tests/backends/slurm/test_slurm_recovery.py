"""Whatever happens to the cluster, a job is neither lost, doubled nor brought back from scancel."""

import shutil

import pytest

from support.slurm_jobs import STEPS

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]


def warn(user):
    user.cluster.run("scancel", "--batch", "--signal=USR1", user.id())


def test_scancel_stays_cancelled_until_resumed(make_slurm_user, slurm_cluster):
    running, racing, waiting = users = [make_slurm_user(slurm_cluster) for _ in range(3)]
    running.begin()
    running("checkpoint", "job")
    running.step_to(3)
    slurm_cluster.run("scancel", running.id())
    # This one is cancelled at the worst moment: after its last look, before its requeue.
    racing.wrap("scontrol", '[[ $1 == requeue ]] && scancel $SLURM_JOB_ID; exec $real "$@"')
    racing.begin()
    warn(racing)
    waiting("submit", waiting.write_job(slurm={"options": ["--hold"]}))
    slurm_cluster.run("scancel", waiting.id())

    for user in users:
        user.wait_until_gone()
        assert (user.status()["state"], user.field("State")) == ("cancelled", "CANCELLED")
    for user in (running, racing):
        user("resume", "job")
        assert user.finish()["restores"] == 1


def test_an_administrators_requeue_and_a_failed_node(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster()
    user = make_slurm_user(cluster)
    user.begin()
    user.step_to(2)
    cluster.run("scontrol", "requeue", user.id())  # Before any checkpoint.
    user.wait_for_events("started", 2)
    user("checkpoint", "job")
    user.step_to(4)

    node = user.field("NodeList")
    cluster.stop_daemon(node)
    # On a node that fails, nothing is left to report the job's end.
    next(up for p in user.processes() for up in p.parents() if up.name() == "slurmstepd").kill()
    user.lose_node()
    # Drained too, because a last reply that the controller handles late puts it back in service.
    for state in ("DRAIN", "DOWN"):
        cluster.run("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")
    user.wait_for_events("restored")
    assert user.field("NodeList") != node
    user.finish()


def test_chaining_where_a_job_cannot_requeue_itself(make_slurm_user, slurm_cluster):
    unwilling, denied, toolless, stranded = (make_slurm_user(slurm_cluster) for _ in range(4))
    denied.wrap("scontrol", "echo Access/permission denied >&2; exit 1")
    toolless.lack("scontrol", "squeue")
    stranded.wrap("scontrol", "exit 127")
    stranded.wrap(
        "sbatch", 'grep -q ckptorch.allocate /proc/$PPID/cmdline && exit 127; exec $real "$@"'
    )
    unwilling.begin("--no-requeue", walltime="20m")
    for user in (denied, toolless, stranded):
        user.begin(walltime="20m")

    for count in (1, 2):
        for user in (unwilling, denied, toolless):
            user.step_to(count + 1)
            warn(user)
        for user in (unwilling, denied, toolless):
            user.wait_for_events("restored", count)
    for user in (unwilling, denied, toolless):
        assert user.field("TimeLimit") == "20:00"
        assert user.finish()["allocations"] == len(user.events("queued")) == 3

    warn(stranded)
    stranded.wait_until_gone()
    status = stranded.status()
    assert status["state"] == "paused" and "ckptorch resume" in status["reason"]
    stranded("resume", "job")
    assert stranded.finish()["restores"] == 1


def test_a_controller_that_is_briefly_down(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster("MessageTimeout=3")
    user, latecomer = make_slurm_user(cluster), make_slurm_user(cluster)
    user.begin(walltime="20s")
    cluster.stop_daemon("slurmctld")
    user.wait_for_events("ended")
    latecomer.wrap("sbatch", f'$real "$@" || {{ touch {latecomer.root}/failed; exit 1; }}')
    submitting = latecomer.start("submit", latecomer.write_job())
    latecomer.until((latecomer.root / "failed").exists, "sbatch failed")
    assert user.status()["state"] == "queued"

    cluster.start_daemon("slurmctld")
    assert submitting.wait() == 0
    user.wait_for_events("restored")
    user.finish()
    latecomer.finish()
    assert len(cluster.run("squeue", "-h", "-t", "all").stdout.splitlines()) == 2


@pytest.mark.parametrize("accepted", ["at once", "late"])
def test_a_lost_reply_from_sbatch(slurm_user, accepted):
    """A request that lingers in the controller is granted after it has been sent again."""
    user, once = slurm_user, slurm_user.root / "once"
    first = '$real "$@" >/dev/null' if accepted == "at once" else ":"
    again = '$real "$@" >/dev/null' if accepted == "late" else ":"
    user.wrap(
        "sbatch",
        f'if [[ -e {once} ]]; then {again}; exec $real "$@"; fi; touch {once}; {first}\n'
        "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1",
    )
    user.begin()
    assert user.field("State") == "RUNNING"
    assert user.finish()["allocations"] == 1
    user.wait_until_gone()
    folders = user.cluster.run("squeue", "-h", "-t", "all", "-o", "%Z").stdout.splitlines()
    assert folders.count(str(user.dir)) == (1 if accepted == "at once" else 2)


def test_a_reused_id_is_another_job(make_slurm_cluster, make_slurm_user):
    """These clusters keep no accounts, and each starts counting at 1."""
    user = make_slurm_user(make_slurm_cluster())
    user("submit", user.write_job(slurm={"options": ["--hold"]}))
    user.cluster = make_slurm_cluster()
    user.env.update(user.cluster.env)
    assert user.sbatch("#!/bin/sh\n", "--hold") == user.id() == user.status()["scheduler_id"]

    assert user.status()["state"] == "paused"
    user("cancel", "job")
    assert user.field("State") == "PENDING"
    user("submit", user.write_job())
    user.finish()


def test_a_hail_of_warnings_gives_one_save_and_one_requeue(slurm_user):
    slurm_user.begin()
    while not slurm_user.events("ended"):
        slurm_user.cluster.run("scancel", "-b", "-s", "USR1", slurm_user.id(), check=False)
    slurm_user.wait_for_events("restored")
    status = slurm_user.finish()
    assert (status["checkpoints"], slurm_user.field("RestartCnt")) == (1, "1")


def test_a_node_that_cannot_restore_is_left_and_excluded(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster()
    user = make_slurm_user(cluster)

    def set_state(node, state):
        cluster.run("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")

    # The nodes have different builds of the job's program, and the checkpoint keeps no copy of it.
    for node in ("n1", "n2"):
        shutil.copy("/bin/sh", user.dir / node)
        with (user.dir / node).open("a") as file:
            file.write(node)
    loop = f"echo begun; until [ $(cat gate) = {STEPS} ]; do sleep 0.2; done; echo done"
    set_state("n1", "DRAIN")
    setup, no_copy = "cp -p $SLURMD_NODENAME sh", {"ignore": ["*/sh"]}
    user.begin(command=["./sh", "-c", loop], setup=setup, checkpoint=no_copy)
    set_state("n2", "DRAIN")
    set_state("n1", "RESUME")
    warn(user)

    user.wait_for_events("ended", 2)
    cluster.wait_until(lambda: user.field("State") == "PENDING", "it waited for another node")
    assert cluster.run("squeue", "-h", "-o", "%x").stdout == "n1\n"
    set_state("n2", "RESUME")
    user.allow(STEPS)
    assert user.wait()["state"] == "completed"
    assert [event["host"] for event in user.events("began")] == ["n2", "n1", "n2"]
    assert user.stdout() == "begun\ndone\n"
