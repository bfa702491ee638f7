"""What holds under every scheduler. A new one adds a case to `submitter`."""

import pytest

from ckptorch.sdk import registry
from support.needs import require

pytestmark = [pytest.mark.slow, pytest.mark.needs("criu")]
CASES = ["local", "slurm", "slurm through pyslurm", "htcondor"]
COMMAND = "echo one; until [ -e go ]; do sleep 0.2; done; echo two; exit 7"


@pytest.fixture(params=CASES)
def submitter(request):
    scheduler = request.param.split()[0]
    user = request.getfixturevalue("slurm_user" if scheduler == "slurm" else "user")
    if "pyslurm" in request.param:
        require("pyslurm")
        del user.env["PYTHONPATH"]
        for tool in ("scancel", "squeue"):
            user.wrap(
                tool, f'[[ $1 == --version ]] || echo "$*" >>{user.root}/tools; exec $real "$@"'
            )
    if scheduler == "htcondor":
        user.env.update(request.getfixturevalue("condor_pool").env)
    user.keys = {"scheduler": scheduler, "engine": "criu", "htcondor": {"transfer": False}}
    yield user
    assert not (user.root / "tools").exists(), "pyslurm was passed over"


def test_every_scheduler_has_a_case():
    assert {case.split()[0] for case in CASES} == set(registry.schedulers())


def test_a_job_is_requeued_and_controlled_and_ends_once(submitter):
    user = submitter
    early = {"margin": "58s", "every": "never"}
    user.submit(COMMAND, walltime="1m", checkpoint=early, **user.keys)
    assert "ckptorch.allocate" in user("submit", "job.yaml", "--dry-run").stdout
    user.wait_for_events("restored")
    assert "already" in user("submit", "job.yaml", status=2).stderr
    user("pause", "job")
    assert user.status()["state"] == "paused"
    user("resume", "job")
    user("cancel", "job")
    status = user.status()
    assert (status["state"], status["scheduler"]) == ("cancelled", user.keys["scheduler"])
    (user.dir / "go").touch()
    user("resume", "job", "--wait", status=7)
    assert user.stdout() == "one\ntwo\n"
    assert len(user.events("started")) == 1
