"""The model, the table of keys, the schema and the manual agree."""

import json
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import jsonschema
import msgspec
import pytest
import yaml

from ckptorch.jobfile.keys import CORE_KEYS, job_keys, json_schema

MANUAL = (Path(__file__).parents[2] / "docs/reference/job-file.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
KEY_TABLE = MANUAL.partition("## Keys")[2].partition("\n## ")[0]
DEFAULTS = dict(re.findall(r"^\| `([\w.]+)` \|(.*?)\|", KEY_TABLE, re.MULTILINE))


def test_the_shipped_schema_is_current():
    shipped = (files("ckptorch.spec") / "job.schema.json").read_text()
    assert json.loads(shipped) == json_schema(), "renew it as ckptorch/jobfile/keys.py says"


def test_the_manuals_examples_load_and_fit_the_schema(load):
    assert EXAMPLES
    for example in EXAMPLES:
        assert load(example).name == "fit"
        jsonschema.validate(yaml.safe_load(example), json_schema())


@pytest.mark.parametrize(
    "text", ["waltime: 1h", "checkpoint: {keep: 0}", "workers: {count: 0}", "env: [A]"]
)
def test_the_schema_finds_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(f"command: x\n{text}"), json_schema())


def test_the_manual_lists_every_key_with_its_true_default(load):
    assert DEFAULTS.keys() == job_keys().keys()
    literal = [
        f"{key}={match[1]}"
        for key, default in DEFAULTS.items()
        if (match := re.fullmatch(r" `(.*)` ", default))
    ]
    assert literal
    assert load("command: x", *literal) == load("command: x")


def test_every_key_has_a_field_and_every_field_a_key(load):
    fields = set()
    for name, value in msgspec.structs.asdict(
        load("command: x", "workers.count=1", "container=a")
    ).items():
        is_section = isinstance(value, msgspec.Struct)
        fields |= {f"{name}.{field}" for field in value.__struct_fields__} if is_section else {name}
    fields -= {
        "workers.member",
        "workers.first_nodes",
        "sweep",
        "clonable",
        "options",
    }  # ckptorch's own.
    assert {name + key.suffix for name, key in CORE_KEYS.items()} == fields | {"profile"}


def test_the_model_and_units_do_not_import_yaml():
    code = "import sys, ckptorch.spec.model, ckptorch.base.units; print('yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
