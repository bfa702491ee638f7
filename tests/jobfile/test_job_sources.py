"""Overrides, profiles, command lines, Python values and the starter file."""

from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from ckptorch.cli.init import starter_job_file
from ckptorch.errors import InputError
from ckptorch.jobfile.load import SHIPPED_PROFILES, job_from_mapping, load_job


def test_overrides_win_key_by_key(load):
    job = load(
        "command: x\nwalltime: 1h\nenv: {A: 1, B: 2}\ncheckpoint: {keep: 5, every: 1h}",
        *("checkpoint.every=1m", "checkpoint.every=5m", "env.B=010", "walltime=null"),
        *("slurm.partition=[a, b]", "resources={cpus: 2}", "command=[a, no]"),
    )
    assert (job.checkpoint.every_s, job.checkpoint.keep, job.walltime_s) == (300, 5, None)
    assert (job.env, job.command) == ({"A": "1", "B": "010"}, ("a", "no"))
    assert (job.slurm.partition, job.resources.cpus) == ("a,b", 2)


def test_null_removes_a_whole_section(load):
    job = load("command: x\nenv: {A: 1}\nslurm: {qos: low}", "env=null", "slurm=")
    assert (job.env, job.slurm.qos) == ({}, None)


@pytest.mark.parametrize("text", ["a: b #c", "[1]", '{"a": 1}', "null", "x=y", "'a' 'b'", "*"])
def test_overridden_text_needs_no_quotes(load, text):
    job = load("command: x", f"env.X={text}", f"name={text}")
    assert (job.env["X"], job.name) == (text, text)


def test_a_bad_override_is_named(refusal):
    assert refusal("command: x", "walltime").startswith("--set walltime: expected KEY=VALUE")
    assert refusal("command: x", "walltime=soon").startswith("--set walltime=soon: walltime:")
    assert "Did you mean 'checkpoint.every'?" in refusal("command: x", "checkpont.every=1m")


def write_profile(root, name, text):
    directory = root / "ckptorch/profiles"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(text)


def test_a_profile_gives_only_defaults(load, tmp_path):
    write_profile(
        tmp_path / "site", "lab.yml", "walltime: 1h\nenv: {A: 1, B: 2}\nslurm: {qos: a, account: b}"
    )
    job = load("command: x\nprofile: lab\nenv: {B: 3}\nslurm: {qos: null, account: c}")
    assert (job.walltime_s, job.env) == (3600, {"A": "1", "B": "3"})
    assert (job.slurm.qos, job.slurm.account) == ("a", "c")


def test_the_users_profile_hides_the_sites_which_hides_the_shipped(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_DIRS", f"{tmp_path}/missing:{tmp_path}/site")
    assert load("command: x", "profile=backfill").slurm.time_min_s == "auto"
    for root in ("site", "home/.config"):
        write_profile(tmp_path / root, "backfill.yaml", f"env: {{FROM: {root}}}")
        assert load("command: x", "profile=backfill").env == {"FROM": root}
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "site"))
    assert load("command: x", "profile=backfill").env == {"FROM": "site"}


def test_shipped_profiles(load):
    jobs = {
        path.stem: load("command: x", f"profile={path.stem}") for path in SHIPPED_PROFILES.iterdir()
    }
    assert {name: (job.scheduler, job.htcondor.transfer) for name, job in jobs.items()} == {
        "backfill": ("slurm", "auto"),
        "preemptible": ("slurm", "auto"),
        "htcondor-shared": ("htcondor", False),
        "htcondor-transfer": ("htcondor", True),
    }


def test_profile_mistakes(refusal, tmp_path):
    assert "Did you mean 'backfill'?" in refusal("command: x\nprofile: backfil")
    write_profile(tmp_path / "site", "lab.yaml", "walltime: 1h\nprofile: lab")
    assert "lab.yaml:2: a profile cannot set profile" in refusal("command: x\nprofile: lab")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("./model sample", "model"),
        ("/usr/bin/python3.11 -u -W ignore src/train.py --x 1", "train"),
        ("python -m lab.fit", "lab.fit"),
        ("Rscript --vanilla été.R", "été"),
        ("bash -lc anything", "bash"),
        ("./.hidden", "hidden"),
        ("...", "job"),
    ],
)
def test_a_command_names_its_job(command, name, tmp_path):
    workdir = tmp_path / "$odd ~"
    workdir.mkdir()
    job = job_from_mapping({"command": command.split()}, workdir)
    assert (job.name, job.command, job.workdir) == (name, tuple(command.split()), str(workdir))


def test_python_values_mean_what_the_file_would(load, tmp_path):
    values = {
        "command": [Path("fit"), 1.5],
        "workdir": Path("home"),
        "walltime": 90,
        "checkpoint": {"every": timedelta(minutes=5), "dir": None},
        "htcondor": {"transfer": False},
        "array": range(3),
    }
    assert job_from_mapping(values, tmp_path) == load(
        "command: [fit, 1.5]\nworkdir: home\nwalltime: 90\ncheckpoint: {every: 5m}\n"
        "htcondor: {transfer: no}\narray: 0-2"
    )


@pytest.mark.parametrize("command", [[], [""], ["a", None], {"a"}, ["caf\udce9"]])
def test_python_values_that_are_no_command(command, tmp_path):
    with pytest.raises(InputError, match=r"^job: "):
        job_from_mapping({"command": command}, tmp_path)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"gone\.yaml: cannot read it: No such file"):
        load_job(tmp_path / "gone.yaml")


shared_fixtures = settings(
    deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=150
)


@shared_fixtures
@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=1)), max_size=4))
@example(["no", "010", "a,b", "", "#", "it's", '"', "a \\\n b", "{x}"])
@example(["\N{REPLACEMENT CHARACTER}"])
def test_the_starter_file_gives_its_command_back(load, arguments):
    assert load(starter_job_file(["fit", *arguments])).command == ("fit", *arguments)


PIECES = [*"[]{},:#&*!|>'\"\\%-?~\t ", "\n", "\n  ", ": ", "env", "array", "slurm", "1", "a", "<<"]


@shared_fixtures
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_a_job_or_an_input_error(load, text):
    try:
        job = load(f"command: x\n{text}")
    except InputError as error:
        assert "fit.yaml:" in str(error)
    else:
        assert job.command.startswith("x")
