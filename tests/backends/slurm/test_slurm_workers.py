"""Workers on two nodes. srun listens on every address, so these run only in the container."""

import pytest

from support import workers
from support.cmdstan import MODELS
from support.jobs import program
from support.stan_fits import StanCsv, run_plainly
from support.workloads import stepper_lines

pytestmark = [pytest.mark.slow, pytest.mark.needs("container", "criu")]
STEPS = 6


def warn(user):
    user.cluster.run("scancel", "--batch", "--signal=USR1", user.id())


def hosts(status):
    return workers.each(status, "host")


def test_four_stan_chains_survive_a_killed_chain_and_a_requeue(slurm_user, stan_model):
    user, source = slurm_user, MODELS["eight_schools"]
    chain = (
        f"{stan_model(source)} sample num_warmup=50000 num_samples=200000 thin=200 id=$RANK "
        f"data file={source.with_suffix('.json')} random seed=1 output file=$RANK.csv refresh=5000"
    )
    user.submit(chain, workers={"count": 4, "nodes": 2})
    workers.wait_for_all(user, " 5000 /", 4)
    user("checkpoint", "job")
    workers.kill(user, 2)
    user.until(lambda: workers.each(user.status(), "restores") == [0, 0, 1, 0], "a restore")
    assert hosts(user.status()) == ["n1", "n1", "n2", "n2"]
    warn(user)
    status = user.wait()
    assert (status["state"], status["allocations"]) == ("completed", 2), user.log()
    assert workers.each(status, "restores") == [1, 1, 2, 1]
    for rank in range(4):
        plain = run_plainly(["sh", "-c", f"RANK={rank}; {chain}"], user.root / "plain")
        assert StanCsv(user.dir / f"{rank}.csv").rows == StanCsv(plain / f"{rank}.csv").rows


def test_ranks_on_two_nodes_save_and_restart_together(slurm_user):
    user = slurm_user
    for rank in "01":
        (user.dir / rank).mkdir()
        (user.dir / rank / "gate").symlink_to("../gate")
    command = f"cd $RANK && exec {' '.join(program('stepper', STEPS))}"
    crew = {"count": 2, "nodes": 2, "recovery": "group"}
    user.submit(command, engine="signal", workers=crew)
    workers.wait_for_all(user, "step 1", 2)
    warn(user)
    user.wait_for_events("restored")
    user.allow(3)
    workers.wait_for_all(user, "step 3", 2)
    workers.kill(user, 1)
    user.allow(STEPS)
    status = user.wait()
    assert (status["state"], status["allocations"], hosts(status)) == ("completed", 2, ["n1", "n2"])
    assert (workers.each(status, "restores"), workers.each(status, "deaths")) == ([2, 2], [0, 1])
    expected = "".join(f"step {step}: {value}\n" for step, value in stepper_lines(STEPS))
    assert workers.log(user, 0) == workers.log(user, 1) == expected
