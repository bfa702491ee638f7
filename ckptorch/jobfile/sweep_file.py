"""Makes a sweep's JobSpec from its file. The job is the controller; `sweep.job` is each trial."""

import math
import os
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckptorch.errors import InputError
from ckptorch.jobfile.load import (
    check_backend_options,
    job_from_settings,
    nested_fields,
    without_nulls,
)
from ckptorch.jobfile.names import valid_name
from ckptorch.jobfile.placeholders import fill_command
from ckptorch.jobfile.settings import Overrides, Setting, Settings, apply_overrides, read_settings
from ckptorch.jobfile.sweep_keys import OWN_KEYS, sweep_keys
from ckptorch.jobfile.yaml_reader import read_file
from ckptorch.sdk import registry
from ckptorch.spec.model import JobSpec, Sweep
from ckptorch.spec.tree import Node, Place, Table, Text, did_you_mean, is_null

_OWNERS = {
    "grace_steps": "median",
    "min_steps": "asha",
    "eta": "asha",
    "interval": "pbt",
    "mutable": "pbt",
}


def load_sweep(path: Path, overrides: Overrides = ()) -> JobSpec:
    path = Path(os.path.expanduser(path))
    root = _spelt_out(read_file(path))
    keys = sweep_keys()
    given = without_nulls(apply_overrides(read_settings(root, keys), overrides, keys))
    name = str(given.pop("name").value) if "name" in given else valid_name(path.stem)
    trial = job_from_settings(_take("job.", given), root.place, path.parent, name)
    defaults: Settings = {
        "command": Setting(("ckptorch", "sweep", path.name), root.place),
        "scheduler": Setting("local", root.place),
    }
    own = defaults | _take("controller.", given)
    controller = job_from_settings(own, root.place, path.parent, name)
    job = replace(controller, sweep=_sweep(trial, given, root.place))
    check_backend_options(job, given, root.place)
    return job


def _spelt_out(root: Node) -> Node:
    """`policy: asha` is short for `policy: {name: asha}`, and likewise `metric`."""
    if not isinstance(root, Table):
        return root
    entries = (
        (key, Table(node.place, ((Text(node.place, "name"), node),)))
        if key.value in ("policy", "metric") and isinstance(node, Text) and not is_null(node)
        else (key, node)
        for key, node in root.entries
    )
    return Table(root.place, tuple(entries))


def _take(prefix: str, given: dict[str, Setting]) -> Settings:
    names = [name for name in given if name.startswith(prefix)]
    return {name.removeprefix(prefix): given.pop(name) for name in names}


def _sweep(trial: JobSpec, given: Mapping[str, Setting], top: Place) -> Sweep:
    fields = nested_fields(given, OWN_KEYS, Path())
    if "space" not in fields:
        raise top.error("there is no space. Add one, such as `space: {lr: {uniform: [0, 1]}}`")
    if "metric.name" not in given:
        raise top.error("there is no metric. Name what the program prints: `metric: {name: loss}`")
    kinds = ("grid", "choice") if fields.get("sampler") == "grid" else ("grid",)
    grid = [len(each["values"]) for each in fields["space"].values() if each["kind"] in kinds]
    if not grid and "trials" not in given:
        raise top.error("only a grid has a number of trials of its own. Add one: `trials: 20`")
    fields.setdefault("trials", math.prod(grid))
    sweep: Sweep = msgspec.convert({**fields, "job": trial}, Sweep)
    clonable = sweep.policy.name == "pbt" and registry.images_processes(trial.engine)
    sweep = replace(sweep, job=replace(trial, clonable=clonable))
    _check(sweep, lambda key: given[key].place if key in given else top, set(given))
    return sweep


def _check(sweep: Sweep, place: Callable[[str], Place], given: set[str]) -> None:
    policy, job = sweep.policy, sweep.job
    for key, owner in _OWNERS.items():
        if f"policy.{key}" in given and policy.name != owner:
            raise place(f"policy.{key}").error(
                f"policy.{key} is for {owner}, not {policy.name}. Remove it, or set policy.name"
            )
    if policy.name == "asha" and (policy.max_steps or 0) <= policy.min_steps:
        raise place("policy.name").error(
            "asha needs a policy.max_steps above policy.min_steps. Give the steps of a full trial"
        )
    if policy.name == "pbt" and job.workers:
        raise place("policy.name").error("pbt cannot clone a job with workers. Remove job.workers")
    if sweep.metric.file and not _is_each_trials_own(sweep.metric.file, sweep):
        raise place("metric.file").error(
            "trials would report to the same file. Put {id} into its name"
        )
    for name in set(policy.mutable) - sweep.space.keys():
        advice = did_you_mean(name, sweep.space) or f"The space has {', '.join(sweep.space)}"
        raise place("policy.mutable").error(f"{name!r} is not a parameter. {advice}")
    if sweep.sampler == "tpe" and not find_spec("optuna"):
        raise place("sampler").error("tpe needs Optuna. Run: pip install 'ckptorch[optuna]'")
    command = job.command if isinstance(job.command, str) else " ".join(job.command)
    for name in re.findall(r"(?<!\$)\{(\w+)\}", command):
        unused = [each for each in sweep.space if f"{{{each}}}" not in command]
        if name not in (*sweep.space, "id") and (guess := did_you_mean(name, unused)):
            raise place("").error(f"the command has {{{name}}}, which is no parameter. {guess}")
    leader = job.workers.leader if job.workers else None
    scripts = [job.command, job.setup, job.signal.resume, leader]
    for name, dimension in sweep.space.items():
        try:
            for script, value in product(filter(None, scripts), dimension.values):
                fill_command(script, {name: value})
        except InputError as error:
            raise place(f"space.{name}").error(str(error)) from None


def _is_each_trials_own(file: str, sweep: Sweep) -> bool:
    if "{id}" in file or sweep.trials == 1 or (sweep.job.clonable and not os.path.isabs(file)):
        return True
    named = {name for name in sweep.space if f"{{{name}}}" in file}
    kinds = ("grid", "choice") if sweep.sampler == "grid" else ("grid",)
    grid = {name: len(each.values) for name, each in sweep.space.items() if each.kind in kinds}
    is_walked_once = sweep.sampler != "tpe" and sweep.trials <= math.prod(grid.values())
    return sweep.policy.name != "pbt" and (
        any(sweep.space[name].kind.endswith("uniform") for name in named)
        or (is_walked_once and grid.keys() <= named)
    )
