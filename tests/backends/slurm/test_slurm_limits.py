"""Real time limits. SLURM's shortest is a minute, so each test runs several jobs side by side."""

import pytest

from support.slurm_jobs import STATUS, STEPS

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]

WITHOUT_WARNING = """
for word; do
  shift
  if [[ -f $word ]]; then sed -i /--signal=/d "$word"; fi
  if [[ $word != --signal=* ]]; then set -- "$@" "$word"; fi
done
exec $real "$@"
"""


def test_three_limits_of_a_minute(make_slurm_user, slurm_cluster):
    user, unwarned, overrun = (make_slurm_user(slurm_cluster) for _ in range(3))
    waiting = user.start("submit", user.write_job(walltime="1m"), "--wait")
    for each in (unwarned, overrun):
        each.wrap("sbatch", WITHOUT_WARNING)
    unwarned.begin("--time=1", checkpoint={"margin": "15s"})  # Only SLURM knows this limit.
    overrun.begin()
    overrun("checkpoint", "job")
    overrun.step_to(3)
    slurm_cluster.run("scontrol", "update", f"JobId={overrun.id()}", "EndTime=now+2")

    for limit in (1, 2, 3):
        user.step_to(limit + 1)
        user.wait_for_events("restored", limit)
    assert user.finish()["allocations"] >= 4
    assert waiting.wait() == STATUS
    assert len(user.events("queued")) == 1, "it kept its id"

    unwarned.wait_for_events("restored")
    assert unwarned.events("ended")[0]["stopped_at"] == 1
    assert "TIME LIMIT" not in unwarned.log()
    unwarned.finish()

    overrun.wait_for_events("restored")
    assert overrun.events("ended")[0]["reason"] == "It reached the time limit."
    overrun.finish()


def test_time_min_fits_a_gap_and_then_asks_for_everything(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster()
    user = make_slurm_user(cluster)
    del user.env["PYTHONPATH"]  # Through pyslurm, where that is installed.
    gap = ("StartTime=now+5minutes", "Duration=120", "Nodes=ALL", "Users=root", "Flags=MAINT")
    cluster.run("scontrol", "create", "reservation", "Reservation=gap", *gap)

    user.begin(walltime="30m", time_min="auto", partition="normal,low")
    user.wait_for_events("planned")
    granted_s = int(user.field("TimeLimit").split(":")[0]) * 60
    plan = user.events("planned")[0]
    assert 120 <= granted_s <= 300
    # The time that SLURM took to answer is taken off twice, and it rounds the start down.
    elapsed_s = plan["at"] - user.events("submitted")[0]["at"]
    assert granted_s - 2 * elapsed_s - 1 < plan["remaining_s"] <= granted_s

    cluster.run("scontrol", "delete", "ReservationName=gap")
    cluster.run("scancel", "--batch", "--signal=USR1", user.id())
    user.wait_for_events("restored")
    assert user.field("TimeLimit") == "30:00"
    user.step_to(STEPS // 2)
    assert user.status()["time_left_s"] > 600
    user.finish()
