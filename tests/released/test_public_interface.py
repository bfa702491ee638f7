"""Today's Python names, commands, flags and job-file keys include all those of the release.

Each test asks the release, upgrades, and asks again.
"""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from support.needs import CHECKOUT
from support.release import run

pytestmark = pytest.mark.needs("release")
SCHEMA = "ckptorch/spec/job.schema.json"


def assert_accepts_same_calls(old, new, where):
    def positional(parameters):
        return [each for each in parameters if each["kind"] != "KEYWORD_ONLY"]

    names = [each["name"] for each in positional(old)]
    assert [each["name"] for each in positional(new)][: len(names)] == names, where
    added = {each["name"]: each for each in new}
    for parameter in old:
        assert parameter["name"] in added, where
        default = added.pop(parameter["name"])["default"]
        assert parameter["default"] in (None, default), where
    for parameter in added.values():
        assert parameter["default"] or parameter["kind"].startswith("VAR_"), where


@pytest.mark.parametrize(
    "module", ["ckptorch", "ckptorch.engine", "ckptorch.scheduler", "ckptorch.errors"]
)
def test_every_public_name_keeps_its_module_and_signature(environment, module):
    describe = (environment.python, Path(__file__).with_name("describe_api.py"), module)
    released = json.loads(run(*describe))
    environment.upgrade()
    today = json.loads(run(*describe, *released))

    assert released and environment.versions_run(module) == ["release", "today"]
    for name, old in released.items():
        new = today[name]
        assert old.keys() == new.keys(), f"{name} has become another kind of thing"
        for fact in old.keys() & {"value", "exit_status"}:
            assert new[fact] == old[fact], name
        for fact in old.keys() & {"choices", "caught_as", "members"}:
            assert set(new[fact]) >= set(old[fact]), name
        if "parameters" in old:
            assert_accepts_same_calls(old["parameters"], new["parameters"], name)
        for method, parameters in old.get("members", {}).items():
            if parameters:
                assert_accepts_same_calls(parameters, new["members"][method], f"{name}.{method}")
        if old.get("is_runtime_checkable"):
            # With one more member, `isinstance` would no longer recognize an existing backend.
            assert new["is_runtime_checkable"], name
            assert new["members"].keys() == old["members"].keys(), name


def flags(help_text):
    """Each flag in the output of `--help`, and whether it takes a value."""
    found = {}
    for names, value in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", help_text, re.MULTILINE):
        found |= dict.fromkeys(names.split(", "), bool(value))
    return found


def test_every_command_keeps_its_flags(early_user, environment):
    listing = early_user("--help").stdout.partition("\nStart:")[2]
    commands = ["", *re.findall(r"^  (\w+)  ", listing, re.MULTILINE)]

    def flags_by_command():
        return {each: flags(early_user(*each.split(), "--help").stdout) for each in commands}

    released = flags_by_command()
    assert len(released) == 20 and released["report"]["-o"] and not released["logs"]["--follow"]
    environment.upgrade()
    assert_includes(flags_by_command(), released)
    assert environment.versions_run("--help") == ["release", "today"]


def assert_includes(new, old, where=""):
    """A later release may add fields to JSON, but changes none."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{where}.{key} is gone"
            assert_includes(new[key], old[key], f"{where}.{key}")
    else:
        assert new == old, where


# The keys `array` and `workers` exclude each other, so it takes two files to use every key.
JOBS = [
    {
        "name": "fit",
        "command": ["./fit", "--steps", 10],
        "workdir": ".",
        "env": {"SEED": "010"},
        "setup": ["true"],
        "engine": "signal",
        "scheduler": "local",
        "walltime": "4:00:00",
        "profile": "backfill",
        "array": "1-9:2%3",
        "resources": {"cpus": 2, "memory": "8G", "gpus": 1},
        "checkpoint": {
            "every": "30m",
            "margin": "5m",
            "keep": 2,
            "rehearse": "never",
            "files": ["*.csv"],
            "ignore": ["*.tmp"],
            "dir": "checkpoints",
            "scratch": "/tmp",
        },
        "limits": {"allocations": 9, "retries": 1, "total_time": "2d"},
        "slurm": {
            "partition": ["short", "long"],
            "account": "lab",
            "qos": "low",
            "time_min": "20m",
            "options": ["--constraint=avx2"],
        },
        "htcondor": {
            "transfer": True,
            "inputs": ["fit"],
            "outputs": ["draws.csv"],
            "options": {"priority": 5},
        },
        "signal": {"send": "TERM", "resume": "./fit --resume", "saved_status": 85},
        "hooks": dict.fromkeys(("checkpoint", "requeue", "completed", "failed"), "true"),
    },
    {
        "command": "./fit",
        "scheduler": "local",
        "workers": {"count": 2, "recovery": "group", "leader": "./lead", "nodes": 1},
    },
]


def dotted_keys(schema):
    keys = set()
    for name, entry in schema["properties"].items():
        keys |= {f"{name}.{key}" for key in entry.get("properties", ())} or {name}
    return keys


def installed_schema(environment):
    """Finds the file in the way that the release's manual gives."""
    code = "from importlib.resources import files; print(files('ckptorch.spec')/'job.schema.json')"
    return Path(run(environment.python, "-c", code, cwd="/").strip())


def test_the_schema_keeps_its_path_and_keys(environment):
    released = json.loads(installed_schema(environment).read_text())
    environment.upgrade()
    assert installed_schema(environment) == CHECKOUT / SCHEMA
    today = json.loads((CHECKOUT / SCHEMA).read_text())

    assert dotted_keys(today) >= dotted_keys(released)
    for job in JOBS:
        jsonschema.validate(job, today)
    used = {key: value for job in JOBS for key, value in job.items()}
    for key in dotted_keys(released):
        section, _, name = key.rpartition(".")
        assert name in (used[section] if section else used), f"no job in this test uses {key}"


@pytest.mark.parametrize("job", JOBS, ids=["array", "workers"])
def test_every_key_is_understood_as_before(early_user, environment, job):
    (early_user.dir / "job.yaml").write_text(json.dumps(job))
    dry_run = ("submit", "job.yaml", "--dry-run", "--json")
    released = json.loads(early_user(*dry_run).stdout)
    environment.upgrade()
    assert_includes(json.loads(early_user(*dry_run).stdout), released)
    assert environment.versions_run("submit") == ["release", "today"]
