"""Makes a JobSpec from a job file, a command line or Python values.

For each key, the first of these that sets it wins: `--set`, the job, its profile, the default.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from ckptorch.base.units import format_duration
from ckptorch.errors import InputError
from ckptorch.jobfile.keys import CORE_KEYS, job_keys
from ckptorch.jobfile.names import name_for_command, valid_name
from ckptorch.jobfile.settings import Overrides, Setting, Settings, apply_overrides, read_settings
from ckptorch.jobfile.yaml_reader import read_file
from ckptorch.sdk import registry
from ckptorch.sdk.keys import Key
from ckptorch.spec.model import JobSpec, Workers
from ckptorch.spec.tree import Node, Place, Table, did_you_mean, from_python, is_null

# In a checkout this is a link to the top-level configs/; a wheel holds the files themselves.
SHIPPED_PROFILES = Path(__file__).with_name("configs")
_NOT_IN_A_PROFILE = ("name", "command", "profile")
_STREAM = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/[0-9]+")


def load_job(path: Path, overrides: Overrides = ()) -> JobSpec:
    path = Path(os.path.expanduser(path))
    root = read_file(path)
    if _is_sweep(root):
        raise root.place.error("this is a sweep file. Use `ckptorch sweep`")
    name = None if _STREAM.fullmatch(str(path)) else valid_name(path.stem)
    return _resolve(root, folder_of(path), overrides, name)


def folder_of(path: Path) -> Path:
    """The folder that a job file's paths are relative to. For a pipe, that is the current one."""
    return Path.cwd() if _STREAM.fullmatch(str(path)) else path.parent


def name_in_file(path: Path) -> str:
    """Read only a job's or sweep's name, since the file may have been broken after submission."""
    root = read_file(path)
    entries = {key.value: node for key, node in root.entries} if isinstance(root, Table) else {}
    if "command" not in entries and not _is_sweep(root):
        raise root.place.error("this is no job file. Give the job's name")
    if "name" not in entries or is_null(entries["name"]):
        return valid_name(path.stem)
    return str(CORE_KEYS["name"].kind.read(entries["name"]))


def _is_sweep(root: Node) -> bool:
    return isinstance(root, Table) and any(key.value == "space" for key, _ in root.entries)


def job_from_mapping(
    values: Mapping[str, object], base: Path, overrides: Overrides = ()
) -> JobSpec:
    """The job that a file in the directory `base` with these keys would describe."""
    return _resolve(from_python(values, Place("job")), base, overrides)


def _resolve(root: Node, base: Path, overrides: Overrides, name: str | None = None) -> JobSpec:
    own = apply_overrides(read_settings(root, job_keys()), overrides, job_keys())
    return job_from_settings(own, root.place, base, name)


def job_from_settings(given: Settings, place: Place, base: Path, name: str | None) -> JobSpec:
    base, own = Path(os.path.expanduser(base)), without_nulls(given)
    if "command" not in own:
        raise place.error("there is no command. Add one, such as `command: python train.py`")
    settings = _profile_settings(own.pop("profile", None)) | own
    if "container.options" in settings and "container.image" not in settings:
        raise settings["container.options"].place.error("container.image is missing. Add it")
    settings.setdefault("workdir", Setting(Path(), place))
    fields = nested_fields(settings, job_keys(), base)
    if "name" not in fields:
        command = fields["command"]
        words = command.split() if isinstance(command, str) else command
        fields["name"] = name or name_for_command(words)
    for section, options in registry.options().items():  # Store their defaults too.
        fields[section] = asdict(msgspec.convert(fields.get(section, {}), options))
    job = JobSpec.from_fields(fields)
    check_job(job, settings)
    check_backend_options(job, settings, place)
    return job


def check_backend_options(job: JobSpec, settings: Mapping[str, Setting], top: Place) -> None:
    for options in registry.options().values():
        for key, message in options.of(job).problems(job):
            raise (settings[key].place if key in settings else top).error(message)


def without_nulls(settings: Settings) -> dict[str, Setting]:
    return {name: setting for name, setting in settings.items() if setting}


def nested_fields(
    settings: Mapping[str, Setting], keys: Mapping[str, Key], base: Path
) -> dict[str, Any]:
    """Turn dotted keys into nested dictionaries, with the field names of `spec.model`."""
    fields: dict[str, Any] = {}
    for name, setting in settings.items():
        if name in keys:
            *parents, field = (name + keys[name].suffix).split(".")
        else:
            table = next(key for key in keys if name.startswith(f"{key}."))
            parents, field = table.split("."), name.removeprefix(f"{table}.")
        target = fields
        for parent in parents:
            target = target.setdefault(parent, {})
        value = setting.value
        target[field] = _absolute(base / value) if isinstance(value, Path) else value
    return fields


def _absolute(path: Path) -> str:
    # Links are kept, since a site's /home or /scratch may lead elsewhere on another node. Only
    # `..` needs them followed.
    absolute = os.path.realpath(path) if ".." in path.parts else os.path.abspath(path)
    try:
        absolute.encode()
    except UnicodeEncodeError:
        raise InputError(f"the path {absolute!a} is not UTF-8. Rename that directory") from None
    return absolute


def check_job(job: JobSpec, settings: Mapping[str, Setting]) -> None:
    if not os.path.isdir(job.workdir):
        raise settings["workdir"].place.error(
            f"workdir: {job.workdir} is not a directory. Create it, or correct the path"
        )
    _check_backends(job, settings)
    _check_shell_syntax(job, settings)
    if job.workers:
        _check_workers(job, job.workers, settings)
    margin = job.checkpoint.margin_s
    if job.walltime_s and isinstance(margin, float) and margin >= job.walltime_s:
        raise settings["checkpoint.margin"].place.error(
            f"checkpoint.margin: {format_duration(margin)} leaves nothing of the walltime of "
            f"{format_duration(job.walltime_s)} to work in. Shorten it, or write auto"
        )


def _check_backends(job: JobSpec, settings: Mapping[str, Setting]) -> None:
    for kind, name in (("engine", job.engine), ("scheduler", job.scheduler)):
        try:
            if name != "auto":
                registry.check_name(kind, name)
        except InputError as error:
            raise settings[kind].place.error(str(error)) from None


def _check_shell_syntax(job: JobSpec, settings: Mapping[str, Setting]) -> None:
    """Refuse shell syntax in values that no shell will read."""
    for name, value in job.env.items():
        if name.endswith("PATH") and re.search(rf"\$\{{?{name}\b", value):
            raise settings[f"env.{name}"].place.error(
                f"env.{name}: values stay as typed, so ${name} would not be expanded. "
                f"Write `setup: export {name}={value}` instead"
            )
    if isinstance(job.command, str) or job.script:
        return
    if os.path.exists(Path(job.workdir, job.command[0])):
        return
    first, *more = job.command[0].split()
    if "/" in first and not os.path.isfile(Path(job.workdir, first)):
        return  # A path with a space, perhaps one that only the compute nodes have.
    if more or re.match(r"\w+=", first):
        raise settings["command"].place.error(
            f"command: no shell reads this, so {job.command[0][:80]!r} would be a program's name. "
            "Give each word by itself, or `sh -c 'LINE'`; in a job file, one string will do"
        )


def _check_workers(job: JobSpec, workers: Workers, settings: Mapping[str, Setting]) -> None:
    if job.script:
        raise settings["command"].place.error(
            "command: workers cannot run a batch script. Give the command that each one runs"
        )
    if workers.nodes > workers.count:
        raise settings["workers.nodes"].place.error(
            "workers.nodes: that is more than there are workers. Lower it, or raise workers.count"
        )
    is_imaged_group = workers.recovery == "group" and registry.images_processes(job.engine)
    if workers.spare and not (is_imaged_group and workers.nodes > 1):
        raise settings["workers.spare"].place.error(
            "workers.spare: only a job with `recovery: group`, on several nodes and under criu, "
            "can replace a lost node. Remove this key"
        )
    if workers.recovery == "worker":
        return
    if job.signal.send == "none":
        raise settings["signal.send"].place.error(
            "signal.send: the ranks of a group must save together, which takes a signal. Name one"
        )


def _profile_settings(choice: Setting | None) -> dict[str, Setting]:
    if choice is None:
        return {}
    path = _find_profile(str(choice.value), choice.place)
    settings = without_nulls(read_settings(read_file(path), job_keys()))
    for name in _NOT_IN_A_PROFILE:
        if name in settings:
            raise settings[name].place.error(f"a profile cannot set {name}. Set it in the job")
    return settings


def _find_profile(name: str, place: Place) -> Path:
    """Look among the user's own profiles, then the site's, then those that ship with ckptorch."""
    directories = _profile_directories()
    profiles: dict[str, Path] = {}
    for directory in directories:
        try:
            files = sorted(directory.iterdir())
        except OSError:
            continue
        for file in files:
            if file.suffix in (".yaml", ".yml"):
                profiles.setdefault(file.stem, file)
    if name in profiles:
        return profiles[name]
    advice = did_you_mean(name, profiles) or (
        f"Use one of {', '.join(sorted(profiles))}, or add NAME.yaml to {directories[0]}"
    )
    raise place.error(f"profile: there is none named {name!r}. {advice}")


def _profile_directories() -> list[Path]:
    user = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(user):
        user = os.path.expanduser("~/.config")
    site = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    roots = [user, *filter(os.path.isabs, site), "/etc"]
    return [*(Path(root, "ckptorch", "profiles") for root in roots), SHIPPED_PROFILES]
