"""Execute nodes that see none of the submitter's files, and pools that are not well."""

# ruff: noqa: F811

import json
import os
import sys

import pytest

from ckptorch.record.lease import current_owner
from support.condor_jobs import CondorUser, condor, only  # noqa: F401

pytestmark = pytest.mark.slow

NO_NAMESPACES = "echo 0 >/proc/sys/user/max_user_namespaces"


@only("transfer")
def test_the_node_has_the_inputs_and_nothing_else_of_the_submitter(condor):
    user = condor.user
    user.env["TOKEN"] = "secret"
    (user.root / "elsewhere.txt").write_text("far")
    (user.dir / "not-an-input").touch()
    (user.dir / "bin").mkdir()
    (user.dir / "bin/look").write_text(
        "#!/usr/bin/env python3\n"
        "import importlib.util, json, os, sys\n"
        "print(json.dumps({\n"
        "  'seen': [path for path in sys.argv[1:] if os.path.exists(path)],\n"
        "  'here': sorted(os.listdir()),\n"
        "  'variables': [os.environ.get(name) for name in ('TOKEN', 'GIVEN', 'PYTHONPATH')],\n"
        "  'home': os.access(os.environ['HOME'], os.W_OK),\n"
        "  'ckptorch': bool(importlib.util.find_spec('ckptorch')),\n"
        "}))\n"
    )
    (user.dir / "bin/look").chmod(0o755)
    hidden = [user.dir, __file__, sys.executable, pytest.__file__, os.environ["HOME"]]
    job = condor.write_job(
        ["bin/look", *hidden, "/opt/criu/criu"],
        env={"GIVEN": "yes"},
        htcondor={"inputs": ["bin/*", "../elsewhere.txt"]},
    )
    user("submit", job, "--wait")
    assert json.loads(user.stdout()) == {
        "seen": [],
        "here": ["bin", "elsewhere.txt"],
        "variables": [None, "yes", None],
        "home": True,
        "ckptorch": False,
    }
    assert user.status()["engine"] == "criu"
    assert not (user.dir / "elsewhere.txt").exists()


@only("transfer")
def test_only_the_named_outputs_come_back_and_a_missing_one_is_a_warning(condor):
    user = condor.user
    command = (
        "mkdir -p out/deep out/empty; seq 2000000 >out/deep/big; chmod 750 out/deep/big; "
        "ln -s deep/big out/link; touch a.csv scratch.dat"
    )
    outputs = {"outputs": ["out/", "*.csv", "absent.txt"]}
    job = condor.write_job(command, htcondor=outputs, checkpoint={"dir": user.root / "store"})
    user("submit", job, "--wait")
    assert sorted(os.listdir(user.dir)) == [".ckptorch", "a.csv", "job.yaml", "out"]
    assert sorted(os.listdir(user.dir / "out")) == ["deep", "empty", "link"]
    assert (user.dir / "out/link").read_text().split() == [str(n + 1) for n in range(2000000)]
    assert (user.dir / "out/deep/big").stat().st_mode & 0o777 == 0o750
    assert any("absent.txt" in warning for warning in user.status()["warnings"])


@only("transfer")
def test_a_job_is_not_completed_until_its_outputs_have_arrived(condor):
    user = condor.user
    (user.dir / "out").mkdir(0o500)
    condor.submit("mkdir out; echo 1 >out/result")
    assert "out/" in condor.wait_for_state("paused")["reason"]
    (user.dir / "out").chmod(0o700)
    user("resume", "job", "--wait")
    assert (user.dir / "out/result").read_text() == "1\n"


@only("transfer")
@pytest.mark.needs("dmtcp")
def test_a_node_without_namespaces_restores_in_a_new_sandbox(condor):
    condor.pool.set_up_nodes(NO_NAMESPACES)
    born = """$(cut -d' ' -f22 "/proc/$$/stat")"""  # It changes at a restore.
    wait = f'while [ "{born}" = "$born" ]; do sleep 0.5; done'
    command = f'born={born}; for i in 1 2; do echo $i | tee -a "$PWD/out"; {wait}; done'
    condor.submit(command, env={"PATH": "/opt/dmtcp/bin:/usr/bin"})
    condor.wait_for_output("1")
    condor.pool.run("condor_vacate_job", condor.id)
    status = condor.wait_for_end()
    assert (status["state"], status["engine"], status["restores"]) == ("completed", "dmtcp", 1)
    assert (condor.user.dir / "out").read_text().split() == ["1", "2"]


@only("transfer")
def test_a_node_without_the_right_python_is_refused_with_the_cause(condor):
    condor.pool.set_up_nodes(f"mount --bind /bin/false {os.path.realpath(sys.executable)}")
    condor.submit("true", limits={"retries": 1})
    reason = condor.wait_for_state("paused")["reason"]
    assert "has no Python {}.{} that can run ckptorch".format(*sys.version_info) in reason
    assert condor.attribute("NumJobStarts") == "2"


def test_a_node_that_cannot_restore_is_avoided(user, make_condor_pool):
    pool = make_condor_pool(
        "SLOT_TYPE_1 = 50%",
        "NUM_SLOTS_TYPE_1 = 2",
        'SLOT1_Machine = "good.example"',
        'SLOT2_Machine = "bad.example"',
        "STARTD_ATTRS = Machine",
        # After its first allocation, the job is given the bad node whenever it accepts that.
        'START = (TARGET.NumJobStarts == 0 || TARGET.CkptorchAvoidHosts != "") == (SlotID == 1) '
        "|| (SlotID == 2 && TARGET.NumJobStarts > 0)",
        'NEGOTIATOR_PRE_JOB_RANK = MY.Machine == "bad.example"',
    )
    pool.set_up_nodes(f'if grep -q bad.example "$_CONDOR_MACHINE_AD"; then {NO_NAMESPACES}; fi')
    condor = CondorUser(user, pool, "transfer")
    condor.submit_stepper(1)
    condor.wait_for_output("step 0")
    pool.run("condor_vacate_job", condor.id)
    assert condor.finish_stepper()["allocations"] == 3
    assert [setback["kind"] for setback in user.events("setback")] == ["unfit"]
    assert "bad.example" in pool.run("condor_history", "-af", "CkptorchAvoidHosts").stdout


def test_a_pool_that_forbids_chirp_is_named_as_the_cause(user, make_condor_pool):
    condor = CondorUser(user, make_condor_pool("ENABLE_CHIRP_IO = False"), "transfer")
    condor.submit("true", limits={"retries": 0})
    assert "ENABLE_CHIRP_IO" in condor.wait_for_state("paused")["reason"]


def test_a_job_outlasts_a_crash_of_the_submit_hosts_queue(user, make_condor_pool):
    pool = make_condor_pool("HISTORY =")
    condor = CondorUser(user, pool, "transfer")
    condor.submit_stepper(1)
    condor.wait_for_output("step 0")
    pool.run("condor_off", "-fast", "-daemon", "schedd")
    pool.wait_until(lambda: pool.run("condor_q", check=False).returncode, "the queue was down")
    assert user.status()["state"] in ("running", "queued")
    pool.run("condor_on", "-daemon", "schedd")
    pool.wait_until(lambda: not pool.run("condor_q", check=False).returncode, "the queue was up")
    user("pause", "job")
    user("resume", "job")
    status = condor.finish_stepper()
    assert (status["allocations"], status["restores"]) == (2, 1)


@only("transfer")
def test_the_node_keeps_the_lease_alive_and_releases_it(condor):
    directory = condor.user.job_dir()
    condor.submit_stepper(1)
    condor.wait_for_output("step 0")
    (file,) = (directory / "lease").iterdir()
    owner = current_owner(directory)
    os.utime(file, (0, 0))
    condor.wait_for(lambda: file.stat().st_mtime > 0, "a heartbeat")
    assert (owner.role, current_owner(directory)) == ("allocation", owner)
    condor.pool.run("condor_hold", condor.id)
    condor.wait_for(lambda: file.stat().st_size == 0, "the lease to be released")
