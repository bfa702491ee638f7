"""Jobs that lose their node to a more important one, on a site that sends no warning."""

import shlex

import pytest

from support.slurm_jobs import COMMAND, STATUS, STEPS, preempt

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]


def test_preempted_five_times(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster(grace_s=24)
    user = make_slurm_user(cluster)
    user.wrap("squeue", f'[[ $SLURM_JOB_ID ]] && echo >>{user.root}/polls; exec $real "$@"')
    user.begin("--nodelist=n1", partition="low")
    for count in range(1, 6):
        user.step_to(count + 1)
        preempt(cluster, "n1")
        user.wait_for_events("restored", count)
    status = user.finish()

    ends = user.events("ended")
    assert [(end["evicted"], end["stopped_at"]) for end in ends[:5]] == [
        (True, number) for number in range(1, 6)
    ]
    assert status["allocations"] == 6
    # A few questions at each start and end, and one for every quarter of the grace time.
    polls = (user.root / "polls").read_text().count("\n")
    assert polls <= 6 * 6 + sum(end["used_s"] for end in ends) / 4


def test_a_task_is_preempted_beside_untouched_siblings(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster(grace_s=24, cpus=2)
    user = make_slurm_user(cluster)
    user("submit", user.write_job(array="1-3", slurm={"partition": "low"}))
    tasks = ["job.1", "job.2", "job.3"]
    for task in tasks:
        user.step_to(2, task)
    # The last task's job id is also that of the whole array.
    assert user.field("JobID", "job.3") == user.id("job.1").partition("_")[0]
    nodes = [user.field("NodeList", task) for task in tasks]
    assert nodes.count(nodes[2]) == 1

    preempt(cluster, nodes[2])
    user.wait_for_events("restored", name="job.3")
    assert [user.finish(task)["allocations"] for task in tasks] == [1, 1, 2]
    assert [user.field("RestartCnt", task) for task in tasks[:2]] == ["0", "0"]


def test_no_grace_loses_only_the_work_since_the_last_checkpoint(
    make_slurm_cluster, make_slurm_user
):
    cluster = make_slurm_cluster("PartitionName=killing PreemptMode=CANCEL")
    requeued, cancelled, handler = users = [make_slurm_user(cluster) for _ in range(3)]
    requeued.begin("--nodelist=n1", partition="low0")
    cancelled.begin("--nodelist=n1", partition="killing")
    # It outlives the TERM, and would then report success.
    lingering = f"trap 'sleep 6; exit 0' TERM; {shlex.join(COMMAND)}"
    handler.begin("--nodelist=n1", partition="low0", command=lingering)
    for user in users:
        user("checkpoint", "job")
        user.step_to(4)

    preempt(cluster, "n1")
    for user in users:
        user.wait_for_events("restored")
        assert user.events("restored")[0]["number"] == 1
        assert user.finish()["allocations"] == 2


def test_what_ends_during_grace_stays_ended(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster(grace_s=3000)  # So long that neither job polls in time.
    finished, cancelled = users = [make_slurm_user(cluster) for _ in range(2)]
    for user in users:
        user.begin("--nodelist=n1", partition="low")
    preempt(cluster, "n1")
    for user in users:
        cluster.wait_until(lambda u=user: u.field("PreemptTime") != "N/A", "the grace time began")

    finished.allow(STEPS)
    cluster.run("scancel", cancelled.id())
    for user in users:
        user.wait_until_gone()
    assert (finished.finish()["allocations"], finished.status()["exit_code"]) == (1, STATUS)
    assert (cancelled.status()["state"], cancelled.field("State")) == ("cancelled", "CANCELLED")
