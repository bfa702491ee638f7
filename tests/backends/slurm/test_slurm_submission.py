"""What SLURM is handed, what it refuses, and what `doctor` finds out about it."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from ckptorch.errors import InputError
from ckptorch.sdk.scheduler import Submission
from ckptorch.spec.model import Array, JobSpec, Resources
from ckptorch_slurm import SlurmScheduler, sbatch
from support.slurm_jobs import pretend_pyslurm

SPEC = JobSpec(
    name="my fit",
    command="./model",
    workdir="/data",
    walltime_s=4 * 3600 - 30,
    resources=Resources(cpus=4, memory_bytes=8 << 30, gpus=1),
    options={
        "slurm": {
            "partition": "short,long",
            "account": "lab",
            "time_min_s": "auto",
            "options": ('--comment=50% "done"', "-Cavx2"),
        }
    },
)


def request(spec=SPEC, directory="/data/.ckptorch/my fit", **fields):
    command = ("/venv/bin/python", "allocate", directory, "slurm", "TICKET")
    log = Path(directory, "ckptorch.log")
    return Submission(spec, Path(directory), "TICKET", command, log, **fields)


def test_the_script_is_the_recorded_one():
    text = SlurmScheduler().describe(request(avoid_hosts=("n7",), shortest_useful_s=500))
    assert text == Path(__file__).with_name("recorded.sbatch").read_text()


@pytest.mark.parametrize(
    ("tasks", "parallel", "option"),
    [
        (range(1, 101), 10, "1-100%10"),
        (range(0, 21, 4), None, "0-20:4"),
        ((1, 2, 3, 7), None, "1-3,7"),
        ((5,), None, "5"),
    ],
)
def test_an_array_is_one_short_option(tasks, parallel, option):
    first = request(directory=f"/data/.ckptorch/v1.2.{tasks[0]}")
    text = SlurmScheduler().describe_array(first, Array(tuple(tasks), parallel))
    assert f"#SBATCH --array={option}\n" in text
    assert "#SBATCH --output=/data/.ckptorch/v1.2.%a/ckptorch.log\n" in text


@pytest.mark.parametrize(("useful_s", "minutes"), [(3, 2), (601, 11), (1e6, 240), (None, 15)])
def test_automatic_time_min_follows_the_cost_of_a_save(useful_s, minutes):
    assert sbatch.time_limits(request(shortest_useful_s=useful_s)) == (240, minutes)


@pytest.mark.parametrize("option", ["--array=1-3", "-a1", "--wait", "--signal=TERM@9", "-Mother"])
def test_options_that_would_derail_the_job_are_refused(option):
    with pytest.raises(InputError, match=r"slurm\.options cannot hold"):
        SlurmScheduler().describe(request(replace(SPEC, options={"slurm": {"options": (option,)}})))


@pytest.mark.parametrize("folder", ["a b %j 'c' $(touch x) #é", "back\\slash\n#SBATCH --hold"])
def test_text_stays_text(make_slurm_user, slurm_cluster, folder):
    user = make_slurm_user(slurm_cluster, folder)
    user.env.update(SBATCH_PARTITION="high", SBATCH_JOB_NAME="other", SQUEUE_PARTITION="low")
    name, comment = 'it\'s `id` %x "#1"', "a \\ \"b\" 'c' #d $e"
    slurm = {"partition": "normal", "options": [f"--comment={comment}"]}
    user("submit", user.write_job("echo ran", name, slurm=slurm), "--wait")

    assert user.stdout(name) == "ran\n"
    seen = [user.field(field, name) for field in ("Name", "Comment", "Partition")]
    assert seen == [name, comment, "normal"]
    assert [path.name for path in user.root.parent.iterdir()] == [folder]
    assert {path.name for path in user.dir.iterdir()} == {".ckptorch", "gate", f"{name}.yaml"}

    # The directives alone say the same as the command line does.
    text = user("submit", f"{name}.yaml", "--dry-run").stdout
    again = slurm_cluster.run("sbatch", "--parsable", "--hold", input=text, cwd=user.dir).stdout
    listing = slurm_cluster.run("squeue", "-h", "-j", again.strip(), "-o", "%j|%k").stdout
    assert listing == f"{name}|{comment}\n"


@pytest.mark.parametrize(
    ("keys", "cause", "way_out"),
    [
        ({"slurm": {"partition": "nowhere"}}, "nowhere", "slurm.partition"),
        ({"resources": {"memory": "9T"}}, "Memory", "resources"),
        ({"array": "5000-5001"}, "array", "MaxArraySize"),
    ],
)
def test_a_refusal_is_explained_and_leaves_nothing(slurm_user, keys, cause, way_out):
    message = slurm_user("submit", slurm_user.write_job(**keys), status=2).stderr
    assert cause in message and way_out in message
    assert not list(slurm_user.dir.glob(".ckptorch/*"))


def test_a_job_that_slurm_accepts_but_will_never_start_says_so(make_slurm_cluster, make_slurm_user):
    cluster = make_slurm_cluster("EnforcePartLimits=NO", "PartitionName=brief Nodes=n1 MaxTime=5")
    user = make_slurm_user(cluster)
    file = user.write_job("echo ran", walltime="1h", slurm={"partition": "brief"})
    user("submit", file)
    user.until(lambda: user.status()["state"] == "paused", "the verdict")
    assert "Lower walltime" in user.status()["reason"]
    user("submit", file, "--set=walltime=5m", "--wait")
    assert not cluster.run("squeue", "--noheader", "--states=pending").stdout


def test_a_start_up_error_is_not_retried(slurm_user):
    slurm_user("submit", slurm_user.write_job("echo no data >&2; exit 3"), "--wait", status=3)
    slurm_user.wait_until_gone()
    assert (slurm_user.status()["allocations"], slurm_user.field("RestartCnt")) == (1, "0")
    assert slurm_user("logs", "job", "--stderr").stdout == "no data\n"


@pytest.mark.parametrize(
    "code", ["import os; os.abort()", "print('nonsense'); raise SystemExit", ""]
)
def test_a_broken_pyslurm_harms_nothing(slurm_user, code):
    version = slurm_user.cluster.run("sbatch", "--version").stdout.split()[-1]
    tried = slurm_user.root / "tried"
    code = f"open({str(tried)!r}, 'w')\n{code}"
    slurm_user.env["PYTHONPATH"] = pretend_pyslurm(slurm_user.root / "broken", version, code)
    slurm_user.submit("true", slurm={"options": ["--hold"]})
    assert slurm_user.status()["state"] == "queued"
    slurm_user("cancel", "job")
    assert slurm_user.field("State") == "CANCELLED"
    assert tried.exists()


def test_doctor_reports_the_sites_settings(make_slurm_cluster, make_slurm_user):
    user = make_slurm_user(make_slurm_cluster("JobRequeue=0", grace_s=90))
    report = json.dumps(json.loads(user("doctor", "--json", status=None).stdout))
    for finding in (
        "JobRequeue=0",
        "requeues jobs in low after 1m30s of grace",
        "requeues jobs in low0 with no grace",
        "pyslurm is not used: 1.0 does not match",
    ):
        assert finding in report
