"""What is handed to qsub, what is refused, and when `scheduler: auto` chooses Grid Engine."""

import re

import pytest

from ckptorch.sdk import registry

HELD = {"options": "-h"}
SMP = {"parallel_environment": "smp"}


@pytest.fixture
def add_resources(gridengine_cluster):
    """Takes lines of `qconf -sc`, which replace those of the same name until the test ends."""
    before = gridengine_cluster.run("qconf", "-sc").stdout

    def add(*lines):
        names = {line.split()[0] for line in lines}
        kept = [line for line in before.splitlines() if line.split()[0] not in names]
        gridengine_cluster.configure("-Mc", "\n".join([*lines, *kept, ""]))

    yield add
    gridengine_cluster.delete_jobs()
    gridengine_cluster.configure("-Mc", before)


def fields(user):
    return dict(re.findall(r"^(\w[\w ]*): +(.*)$", user.request(), re.MULTILINE))


@pytest.mark.needs("criu")
class TestOnACluster:
    def test_the_keys_reach_the_queue(self, gridengine_user):
        user = gridengine_user
        own = {
            "queue": "short.q",
            "project": "physics",
            "options": ["-h", "-ac 'note=my lab'"],
            **SMP,
        }
        resources = {"cpus": 4, "memory": "2G"}
        user("submit", user.write_job(walltime="5m", resources=resources, gridengine=own))
        expected = {
            "hard_queue_list": "short.q",
            "project": "physics",
            "context": "note=my lab",
            "parallel environment": "smp range: 4",
            "hard resource_list": "h_rt=300,mem_free=2048M",
        }
        assert expected.items() <= fields(user).items()
        assert user.status()["state"] == "queued"
        user.cluster.run("qdel", user.id())
        assert user.status()["state"] == "cancelled"

    @pytest.mark.slow
    def test_consumables_are_divided_among_the_slots(self, gridengine_user, add_resources):
        user = gridengine_user
        add_resources("h_vmem h_vmem MEMORY <= YES YES 0 0", "gpu gpu INT <= YES YES 0 0")
        resources = {"cpus": 2, "memory": "2G"}
        file = user.write_job(engine="signal", resources=resources, gridengine=SMP | HELD)
        refusal = user("submit", file, "--set", "resources.gpus=1", status=2).stderr
        assert "counts gpu for each of the 2 CPUs" in refusal
        user("submit", file, "--set", "resources.gpus=2")
        assert fields(user)["hard resource_list"] == "h_vmem=1024M,gpu=1"
        add_resources("gpu gpu INT <= YES JOB 0 0", "h_vmem h_vmem MEMORY <= YES JOB 0 0")
        request = user("submit", file, "--set", "resources.gpus=1", "--dry-run").stdout
        assert "-l h_vmem=2048M -l gpu=1" in request

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("keys", "words"),
        [
            ({"resources": {"cpus": 2}}, "Set gridengine.parallel_environment"),
            ({"resources": {"cpus": 2}, "gridengine": {"parallel_environment": "mpi"}}, "spread"),
            ({"resources": {"cpus": 2}, "gridengine": {"parallel_environment": "no"}}, "-spl"),
            ({"resources": {"gpus": 1}, "engine": "signal"}, "has no resource `gpu`"),
            ({"gridengine": {"queue": "no.q"}}, "qconf -sql"),
            ({"gridengine": {"queue": "short.q"}, "walltime": "1h"}, "lower walltime"),
            ({"gridengine": {"project": "no"}}, "qconf -sprjl"),
            ({"gridengine": {"options": "-l no=1"}}, 'unknown resource "no"'),
        ],
    )
    def test_a_refusal_names_the_way_out(self, gridengine_user, keys, words):
        user = gridengine_user
        assert words in user("submit", user.write_job(**keys), status=2).stderr
        assert not user.job_dir().exists()
        assert not user.cluster.run("qstat").stdout

    @pytest.mark.slow
    @pytest.mark.parametrize("first_try", ['$real "$@" >/dev/null', "true"])
    def test_a_lost_reply_or_request_leaves_one_job(self, gridengine_user, first_try):
        user = gridengine_user
        lose = f"{first_try}; echo 'error: failed receiving gdi request' >&2; exit 1"
        user.wrap("qsub", f'[ -e tried ] && exec $real "$@"; touch tried; {lose}')
        user("submit", user.write_job(gridengine=HELD))
        listing = user.cluster.run("qstat").stdout
        assert re.findall(r"^ *(\d+) ", listing, re.MULTILINE) == [user.id()]

    @pytest.mark.slow
    def test_a_job_that_cannot_start_is_paused_and_resumes(self, gridengine_user):
        user = gridengine_user
        user("submit", user.write_job("echo ran", gridengine={"options": f"-wd {user.dir}/new"}))
        status = user.wait()
        assert status["state"] == "paused"
        assert f"qstat -j {user.id()}" in status["reason"]
        (user.dir / "new").mkdir()
        user("resume", "job", "--wait")
        assert user.stdout() == "ran\n"
        user.wait_until_gone()

    @pytest.mark.slow
    def test_a_silent_qmaster_cancels_nothing(self, gridengine_user):
        user = gridengine_user
        user("submit", user.write_job(gridengine=HELD))
        user.env["SGE_QMASTER_PORT"] = "6450"  # Nothing listens there in the cluster's network.
        status = user.status()
        assert status["state"] == "queued"
        assert "did not answer" in status["reason"]

    def test_a_later_job_with_the_same_number_is_left_alone(self, gridengine_user):
        user = gridengine_user
        user("submit", user.write_job(gridengine=HELD))
        user.cluster.run("qalter", "-N", "another", user.id())
        user("cancel", "job")
        assert fields(user)["job_name"] == "another"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"options": "-t 1-3"}, "Use the key `array`"),
        ({"options": ["-notify"]}, "would kill the job"),
        ({"options": ["-l a=1", "b=2"]}, "'b=2' is not a qsub option"),
        ({"options": "-A 'open"}, "open quote"),
        ({"pe": "smp"}, "parallel_environment"),
    ],
)
def test_bad_keys_are_refused_when_the_file_is_read(user, keys, words):
    assert words in user("submit", user.write_job("true", gridengine=keys), status=2).stderr


def test_another_schedulers_qsub_or_a_client_without_a_cluster_is_not_enough(tmp_path, monkeypatch):
    def install(directory, tool, output):
        (tmp_path / directory).mkdir(exist_ok=True)
        (tmp_path / directory / tool).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / directory / tool).chmod(0o755)

    scheduler = registry.scheduler("gridengine")
    monkeypatch.setenv("PATH", f"{tmp_path}/pbs:{tmp_path}/sge")
    monkeypatch.setenv("SGE_ROOT", str(tmp_path))
    for tool in ("qsub", "qstat"):
        install("pbs", tool, "PBS")
    assert scheduler.unavailable() == "qconf is not on PATH."
    for tool in ("qconf", "qstat"):
        install("sge", tool, "<job_info/>")
    assert "holds no cluster" in scheduler.unavailable()
    (tmp_path / "default/common").mkdir(parents=True)
    (tmp_path / "default/common/act_qmaster").touch()
    assert scheduler.unavailable() is None
    assert scheduler.query(["1#job"]) == {"1#job": "cancelled"}  # PBS's reply would be an error.
