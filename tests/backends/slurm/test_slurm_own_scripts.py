"""A user's own batch script, with `ckptorch run --` before its command."""

import shlex
import signal

import pytest

from support.slurm_jobs import COMMAND, STATUS, uninterrupted_output

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]

SCRIPT = f"""#!/bin/bash
#SBATCH --time=10
ckptorch run --engine criu -- {shlex.join(COMMAND)} >out$SLURM_ARRAY_TASK_ID
echo "$? $1 $SLURM_CPUS_PER_TASK" >>after$SLURM_ARRAY_TASK_ID
"""


@pytest.mark.parametrize("requeueing", ["on request", "denied"])
def test_the_script_goes_on_only_once_the_command_has_ended(
    make_slurm_cluster, make_slurm_user, requeueing
):
    user = make_slurm_user(make_slurm_cluster("JobRequeue=0"))
    if requeueing == "denied":
        user.wrap("scontrol", "echo Access/permission denied >&2; exit 1")
    first = user.sbatch(SCRIPT, "--time=1", "--cpus-per-task=3", arguments=["a b"])
    user.step_to(3, "grower")
    user.wait_for_events("restored", name="grower")

    assert (user.finish("grower")["scheduler_id"] == first) == (requeueing != "denied")
    user.wait_until_gone()
    assert (user.dir / "after").read_text() == f"{STATUS} a b 3\n"
    assert (user.dir / "out").read_text() == uninterrupted_output()


def test_each_task_of_an_array_script_requeues_alone(slurm_user):
    user, tasks = slurm_user, ["grower.1", "grower.2", "grower.3"]
    user.sbatch(SCRIPT, "--array=1-3")
    for task in tasks:
        user.step_to(2, task)
    (supervisor,) = (
        process
        for process in user.processes()
        if "run" in process.cmdline() and process.environ()["SLURM_ARRAY_TASK_ID"] == "3"
    )
    supervisor.send_signal(signal.SIGUSR1)
    user.wait_for_events("restored", name="grower.3")

    assert [user.finish(task)["allocations"] for task in tasks] == [1, 1, 2]
    user.wait_until_gone()
    assert [(user.dir / f"after{n}").read_text() for n in "123"] == [f"{STATUS}  \n"] * 3
