"""A silent controller, a suspension and a bad node are no verdict on a job."""

import os
import time

import psutil
import pytest

from ckptorch.base import durable
from ckptorch.base.processes import Identity
from ckptorch.record import lease
from support.broken_criu import wrap_criu

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]


@pytest.mark.parametrize("handler", ["exit 0", "sleep 3; exit 0"])
def test_term_whose_cause_cannot_be_asked_for_is_no_success(slurm_user, handler):
    user, silent = slurm_user, slurm_user.root / "silent"
    timeout = "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1"
    user.wrap("squeue", f'if [[ -e {silent} ]]; then {timeout}; fi; exec $real "$@"')
    wait = "until [ -e go ]; do sleep 0.1; done"
    user.begin(command=f"trap '{handler}' TERM; echo began; {wait}; echo done")
    user("checkpoint", "job")
    silent.touch()
    user.cluster.run("scontrol", "requeue", user.id())
    user.wait_for_events("ended")
    silent.unlink()
    assert user.events("ended")[0]["phase"] == "queued"
    user.wait_for_events("restored")
    (user.dir / "go").touch()
    assert (user.wait()["state"], user.stdout()) == ("completed", "began\ndone\n")


def test_a_suspended_job_keeps_its_lease(slurm_user):
    user = slurm_user
    user.begin()
    user.cluster.run("scontrol", "suspend", user.id())
    supervisor = lease.current_owner(user.job_dir()).process.pid
    user.until(lambda: psutil.Process(supervisor).status() == "stopped", "the suspension")
    # As a login node sees it: owned by a process elsewhere, which has been silent for long.
    (held,) = (user.job_dir() / "lease").iterdir()
    owner = lease.Owner(Identity("n1", "another boot", supervisor, 1), "allocation")
    held.write_bytes(durable.encode(owner, lease.FORMAT))
    os.utime(held, (time.time() - 2 * lease.STALE_S,) * 2)

    for command in ("resume job", "submit job.yaml", "run job.yaml", "rm job", "pause job"):
        refusal = user(*command.split(), status=2).stderr
        assert list((user.job_dir() / "lease").iterdir()) == [held], command
        assert user.id() in refusal
    user.cluster.run("scontrol", "resume", user.id())
    assert user.finish()["allocations"] == 1


def test_a_node_on_which_only_this_restore_fails_is_left(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster()
    user = make_slurm_user(cluster)

    def set_state(node, state):
        cluster.run("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")

    # n1 has passed the self-test, whose job has another name.
    fails = '[ "$1 $SLURMD_NODENAME" = "restore n1" ] && case "$*" in *$(cat id)*) exit 1; esac'
    armed = wrap_criu(user, fails)
    set_state("n1", "DRAIN")
    user.begin(limits={"retries": 1})
    (user.root / "id").write_text(user.scratch().name)
    armed.touch()
    set_state("n2", "DRAIN")
    set_state("n1", "RESUME")
    cluster.run("scancel", "--batch", "--signal=USR1", user.id())
    user.wait_for_events("ended", 2)
    assert not user.events("condemned")
    set_state("n2", "RESUME")
    user.finish()
    assert [event["host"] for event in user.events("began")] == ["n2", "n1", "n2"]
