"""Reads a file's tree and `--set` strings into values by dotted key, and explains unknown keys."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

from ckptorch.errors import InputError
from ckptorch.jobfile.keys import SHORTHANDS
from ckptorch.jobfile.yaml_reader import read_value
from ckptorch.sdk import registry
from ckptorch.sdk.keys import PATH, Key
from ckptorch.spec.tree import Node, Place, Table, Text, did_you_mean, from_python, is_null


@dataclass(frozen=True)
class Setting:
    value: object
    place: Place


Keys = Mapping[str, Key]
Settings = dict[str, Setting | None]
"""Values by dotted key, such as `walltime` or `env.NAME`. None stands for a key set to null."""
Overrides = Mapping[str, object] | Sequence[str]
"""Values by dotted key, or the `KEY=VALUE` strings of `--set`."""


def read_settings(root: Node, keys: Keys) -> Settings:
    if not isinstance(root, Table):
        raise root.place.error(
            "expected `key: value` lines, with a space after the colon, "
            "such as `command: python train.py`"
        )
    settings: Settings = {}
    for name, place, setting in _walk(root, "", keys):
        if name in settings:
            raise place.error(f"{name!r} is set twice. Keep one")
        settings[name] = setting
    return settings


def apply_overrides(settings: Settings, overrides: Overrides, keys: Keys) -> Settings:
    for name, place, node in _read_overrides(overrides, keys):
        if is_null(node):
            settings = {key: old for key, old in settings.items() if not key.startswith(f"{name}.")}
        settings = settings | read_settings(Table(place, ((Text(place, name), node),)), keys)
    return settings


def _read_overrides(overrides: Overrides, keys: Keys) -> Iterator[tuple[str, Place, Node]]:
    if isinstance(overrides, Mapping):
        place = Place("overrides")
        yield from ((name, place, from_python(value, place)) for name, value in overrides.items())
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        place = Place(f"--set {override}" if override.isprintable() else f"--set {override!r}")
        name, equals, value = override.partition("=")
        if not equals:
            raise place.error("expected KEY=VALUE, such as checkpoint.every=5m")
        yield name.strip(), place, _override_value(name.strip(), value, place, keys)


def _override_value(name: str, value: str, place: Place, keys: Keys) -> Node:
    """The shell has delimited the value already, so `#` and `: ` in it are ordinary text."""
    if name == "name":
        return Text(place, value, quoted=True)
    types = keys[name].kind.schema["type"] if name in keys else ()
    assert isinstance(types, tuple)
    takes_table = "object" in types or _is_section(name, keys)
    if (value.startswith("[") and "array" in types) or (value.startswith("{") and takes_table):
        return read_value(value, place)
    if value.startswith(("'", '"')) and value.endswith(value[0]):
        with suppress(InputError):
            if isinstance(node := read_value(value, place), Text):
                return node
    return Text(place, value)


def _is_section(name: str, keys: Keys) -> bool:
    return any(key.startswith(f"{name}.") for key in keys)


def _walk(table: Table, prefix: str, keys: Keys) -> Iterator[tuple[str, Place, Setting | None]]:
    for label, node in table.entries:
        name, place = prefix + label.value, label.place
        if isinstance(node, Text) and not is_null(node) and label.value in SHORTHANDS:
            name = full if (full := prefix + SHORTHANDS[label.value]) in keys else name
        key = keys.get(name)
        if key and not key.kind.check_entry_name:
            is_home = key.kind is PATH and isinstance(node, Text) and node.value == "~"
            with _errors_at(place, name):
                unset = is_null(node) and not is_home
                setting = None if unset else Setting(key.kind.read(node), place)
            yield name, place, setting
        elif key or _is_section(name, keys):
            if isinstance(node, Table):
                yield from _walk(node, f"{name}.", keys)
            elif not is_null(node):
                inner = (other for other in keys if other.startswith(f"{name}."))
                example = next(inner, "NAME").rpartition(".")[2]
                raise place.error(
                    f"{name} takes `key: value` pairs. Write it like `{name}: {{{example}: ...}}`"
                )
        else:
            yield name, place, _table_entry(name, node, place, keys)


def _table_entry(name: str, node: Node, place: Place, keys: Keys) -> Setting:
    for owner, key in keys.items():
        if key.kind.check_entry_name and name.startswith(f"{owner}."):
            with _errors_at(place, owner):
                key.kind.check_entry_name(name.removeprefix(f"{owner}."))
            with _errors_at(place, name):
                return Setting(key.kind.read(node), place)
    with _errors_at(place, name):  # A backend that cannot be loaded has declared no keys.
        registry.check_loads(name.removeprefix("job.").removeprefix("controller.").split(".")[0])
    raise place.error(f"unknown key {name[:80]!r}. {_unknown_key_advice(name, node, keys)}")


def _unknown_key_advice(name: str, node: Node, keys: Keys) -> str:
    section, _, last = name.rpartition(".")
    if ":" in name or "=" in name:
        return "Write `key: value`, with a space after the colon"
    siblings = dict.fromkeys(
        key.removeprefix(f"{section}.").partition(".")[0]
        for key in keys
        if not section or key.startswith(f"{section}.")
    )
    word = last.lower().replace("-", "_")
    meant = [
        other for other, key in keys.items() if word in (other.rpartition(".")[2], *key.mistaken_as)
    ]
    if meant and word not in siblings:
        # Several sections may have such a key. Take the one most like the section that was typed.
        meant.sort(key=lambda key: -SequenceMatcher(None, section, key.rpartition(".")[0]).ratio())
        outer, _, inner = meant[0].rpartition(".")
        where = f"indented under `{outer}:`" if outer else "not indented"
        return f"Did you mean {meant[0]!r}? In a file that is `{inner}:`, {where}"
    full_names = () if section and siblings else keys
    if guess := did_you_mean(word, siblings) or did_you_mean(name, full_names):
        return guess
    known = siblings or dict.fromkeys(key.partition(".")[0] for key in keys)
    advice = f"The keys here are: {', '.join(known)}"
    if section and is_null(node):
        advice += ". Inside {}, put a value that holds a comma in quotes"
    return advice


@contextmanager
def _errors_at(place: Place, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise place.error(f"{name}: {error}") from None
