"""Applies `--set` to a job that is stored already, and says which keys cannot change and why."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptorch.jobfile import load, sweep_file
from ckptorch.jobfile.keys import job_keys
from ckptorch.jobfile.settings import Keys, Overrides, Setting, apply_overrides
from ckptorch.sdk import registry
from ckptorch.spec.model import JobSpec
from ckptorch.spec.tree import Place

Values = dict[str, Any]
"""By dotted key, as job.json has them."""

# Each name stands for a key, or for all keys of a section. Those of schedulers may change too.
_MAY_CHANGE = (
    *("scheduler", "walltime", "resources", "checkpoint", "limits", "hooks", "setup", "signal"),
    *("env", "engine", "parallel"),
)
_FIXED_BY_A_CHECKPOINT = {
    "env": "the saved program keeps the environment that it started with",
    "engine": "a checkpoint is always restored by the engine that made it",
    "checkpoint.dir": "the job's checkpoints are in the present one",
}
_FIXED = {
    "name": "the job's directory and its checkpoints are known by it",
    "command": "a checkpoint holds the running command itself",
    "workdir": "the job's files are in the present one",
    "container": "a checkpoint needs the programs and libraries of the present one",
    "workers": "a checkpoint holds the present workers, and each has been told of the others",
    "array": "each task is a job of its own by now",
    **dict.fromkeys(("space", "metric", "policy", "sampler", "seed"), "the trials rest on it"),
}
_WAYS_OUT = {
    "profile": "Set the keys that the profile holds",
    "trials": "Change it in the sweep file, and run `ckptorch sweep` again",
}
_STORED = Setting(None, Place("the job's settings"))


def changed(spec: JobSpec, overrides: Overrides, *, has_saved_work: bool) -> JobSpec:
    """A null stands for the key's default, and a path is relative to the current directory."""
    keys, present = _keys_of(spec), _values(spec)
    unchanged = dict.fromkeys(present, _STORED)
    given = apply_overrides({**unchanged}, overrides, keys)
    places, wanted, defaults = {}, {}, _values(_blank_job())
    defaults |= {"workers.nodes": 1, "workers.spare": 0} if spec.workers else {}
    for name in given | unchanged:
        if (setting := given.get(name)) is _STORED:
            continue
        value = _stored_form(name, setting, keys) if setting else defaults.get(_in_job(name))
        if value != present.get(name):
            places[name], wanted[name] = setting or Setting(None, Place("--set")), value
            if not _only_moves_parts(spec, name, value, places[name].place):
                _refuse_if_fixed(name, places[name].place, has_saved_work)
    new = with_values(spec, wanted)
    if "workers.nodes" in wanted and spec.workers and new.workers:
        new = replace(new, workers=replace(new.workers, first_nodes=spec.workers.parts))
    settings = unchanged | {_in_job(name): _STORED for name in present}
    settings |= {_in_job(name): setting for name, setting in places.items()}
    for job in (new, new.sweep.job) if new.sweep else (new,):
        load.check_job(job, settings)
        load.check_backend_options(job, settings, _STORED.place)
    return new


def differences(old: JobSpec, new: JobSpec) -> tuple[Values, Values]:
    """The keys that differ, with their values before and after."""
    before, after = _values(old), _values(new)
    names = [name for name in before | after if before.get(name) != after.get(name)]
    return {name: before.get(name) for name in names}, {name: after.get(name) for name in names}


def with_units(spec: JobSpec, values: Values) -> Values:
    """With `walltime_s` for `walltime`, as in JSON output."""
    keys = _keys_of(spec)
    return {name + (keys[name].suffix if name in keys else ""): values[name] for name in values}


def copy_keys(names: Iterable[str], source: JobSpec, target: JobSpec) -> JobSpec:
    values = _values(source)
    return with_values(target, {name: values.get(name) for name in names})


def with_values(spec: JobSpec, values: Values) -> JobSpec:
    """All else stays as it is stored, even the keys of a backend that is not installed."""
    fields, keys = spec.to_fields(), _keys_of(spec)
    for name, value in values.items():
        *parents, field = _path(name, keys, spec)
        target = fields
        for parent in parents:
            target = target.setdefault(parent, {})
        if value is None and name not in keys:  # An entry of a table, such as `env.NAME`.
            target.pop(field, None)
        else:
            target[field] = value
    return JobSpec.from_fields(fields)


def _only_moves_parts(spec: JobSpec, name: str, value: Any, place: Place) -> bool:
    """The parts of a group that is saved as images can be restored on other numbers of nodes."""
    workers = spec.workers
    if not (workers and workers.recovery == "group" and workers.parts > 1):
        return False
    if not registry.images_processes(spec.engine):
        return False
    if name == "workers.nodes" and value > workers.parts:
        raise place.error(
            f"workers.nodes cannot be more than {workers.parts}, because the workers that began "
            "on one node are saved as one. To start anew, submit under another name"
        )
    return name in ("workers.nodes", "workers.spare")


def _refuse_if_fixed(name: str, place: Place, has_saved_work: bool) -> None:
    key = _in_job(name)
    section = key.partition(".")[0]
    reasons = _FIXED | (_FIXED_BY_A_CHECKPOINT if has_saved_work else {})
    reason = reasons.get(key) or reasons.get(section)
    if reason or section not in (*_MAY_CHANGE, *registry.names("scheduler")):
        reason = reason or "it is settled when a job is submitted"
        way_out = _WAYS_OUT.get(key, "To start anew, submit under another name")
        raise place.error(f"{name} cannot change, because {reason}. {way_out}")


def _keys_of(spec: JobSpec) -> Keys:
    return sweep_file.all_keys() if spec.sweep else job_keys()


def _in_job(name: str) -> str:
    """A sweep's key as a job file has it."""
    return name.removeprefix("job.").removeprefix("controller.")


def _path(name: str, keys: Keys, spec: JobSpec) -> list[str]:
    """Where `to_fields` has the key."""
    owner = name if name in keys else next(key for key in keys if name.startswith(f"{key}."))
    path = (owner + keys[owner].suffix).split(".")
    if owner != name:
        path.append(name.removeprefix(f"{owner}."))
    if not spec.sweep or name == "name":
        return path
    return path[1:] if path[0] == "controller" else ["sweep", *path]


def _values(spec: JobSpec) -> Values:
    """The release stored no defaults for backends that came later, so these are filled in."""
    keys, fields = _keys_of(spec), _plain(spec.to_fields())
    found: Values = {}
    for job in (fields, fields["sweep"]["job"]) if spec.sweep else (fields,):
        for section, options in registry.options().items():
            job[section] = _plain(options()) | job.get(section, {})
    for name, key in keys.items():
        value = _look_up(fields, _path(name, keys, spec))
        if key.kind.check_entry_name:
            found |= {f"{name}.{entry}": each for entry, each in (value or {}).items()}
        else:
            found[name] = value
    return found


def _look_up(fields: Any, path: Iterable[str]) -> Any:
    with suppress(KeyError, TypeError):  # A section such as `workers` may be None.
        for part in path:
            fields = fields[part]
        return fields
    return None


def _stored_form(name: str, setting: Setting, keys: Keys) -> Any:
    value: Any = load.nested_fields({name: setting}, keys, Path.cwd())
    while isinstance(value, Mapping) and len(value) == 1:
        (value,) = value.values()
    return _plain(value)


def _plain(value: object) -> Any:
    """Lists for tuples and dictionaries for structs, so that equal values compare as equal."""
    return json.loads(json.dumps(msgspec.to_builtins(value)))


def _blank_job() -> JobSpec:
    return JobSpec(name="", command="", workdir="")
