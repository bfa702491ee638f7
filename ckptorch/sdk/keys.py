"""Job-file keys, and the kinds of value that they take: how each is read, and its JSON Schema.

A backend that has keys of its own sets `options` to a subclass of `Options`.
A reader raises InputError with the cause and the way out; its caller adds the place and the key.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from ckptorch.base.units import DAY, MIB, parse_duration, parse_size
from ckptorch.errors import InputError
from ckptorch.spec.model import JobSpec
from ckptorch.spec.tree import Items, Node, Table, Text, did_you_mean

__all__ = [
    "Options", "Key", "Kind", "Node",
    "WORD", "PATTERNS", "choice", "duration", "table",
    "text", "line", "items", "LIST_SCHEMA", "COMMA_ADVICE",
]  # fmt: skip

# An editor's YAML guesses types, so wherever text is wanted it may see a number or a boolean.
SCALAR = ("string", "number", "boolean")
TEXT_SCHEMA: Mapping[str, object] = {"type": SCALAR}
LIST_SCHEMA: Mapping[str, object] = {"type": (*SCALAR, "array"), "items": TEXT_SCHEMA}

COMMA_ADVICE = "Inside [] or {}, put a value that holds a comma in quotes"

_O = TypeVar("_O", bound="Options")
_MAX_TEXT_BYTES = 100 * 1024  # Linux passes a program no argument or variable over 128 KiB
_MAX_DURATION_S = 3650 * DAY
_MAX_SIZE_BYTES = 1 << 50


@dataclass(frozen=True)
class Kind:
    read: Callable[[Node], object]
    schema: Mapping[str, object]
    check_entry_name: Callable[[str], None] | None = None
    """Set for a table whose names the user chooses; `read` then reads one entry's value."""


@dataclass(frozen=True, eq=False)
class Key:
    """One key of a job file. Loading, `--set`, suggestions and the JSON Schema all follow it."""

    kind: Kind
    description: str
    mistaken_as: tuple[str, ...] = ()
    """Wrong names that people give this key. They are not accepted, but lead to a suggestion."""
    suffix: str = ""
    """The unit that the model's field adds to the key's name, such as `_s`."""


class Options(Struct, frozen=True):
    """The job-file keys of one backend. Annotate each field of a subclass with its `Key`."""

    section: ClassVar[str]
    """The backend's name, under which its keys stand in a job file."""

    @classmethod
    def of(cls: type[_O], spec: JobSpec) -> _O:
        return msgspec.convert(spec.options.get(cls.section, {}), cls)

    @classmethod
    def keys(cls) -> dict[str, Key]:
        """Map each field's name to its key."""
        hints = get_type_hints(cls, include_extras=True)
        return {field: hints[field].__metadata__[0] for field in cls.__struct_fields__}

    def problems(self, spec: JobSpec) -> Iterable[tuple[str, str]]:
        """Check keys against each other. Yield the dotted key at fault, and the message."""
        return ()


def text(node: Node) -> str:
    if not isinstance(node, Text):
        found = "a list" if isinstance(node, Items) else "`key: value` pairs"
        raise InputError(f"expected one value, found {found}. If it is text, put it in quotes")
    if match := re.search("[\0\ud800-\udfff]", node.value):
        raise InputError(f"{match[0]!a} is not a character that a job can hold. Remove it")
    if len(node.value.encode()) > _MAX_TEXT_BYTES:
        raise InputError("it is longer than 100 KiB. Move it to a file that the command reads")
    return node.value


def line(node: Node) -> str:
    value = text(node).strip()
    if not value:
        raise InputError("it is empty. Give a value, or remove it")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", value):
        raise InputError(f"{value!r} holds a line break or a control character. Remove that")
    return value


def items(node: Node) -> tuple[Node, ...]:
    """A list's items; one value counts as a list of one."""
    if isinstance(node, Table):
        raise InputError("expected a list, found `key: value` pairs. If it is text, quote it")
    return node.items if isinstance(node, Items) else (node,)


def word(node: Node) -> str:
    value = line(node)
    if " " in value:
        raise InputError(f"{value!r} holds a space. Give one name")
    return value


def _expand(path: str) -> str:
    """Replaces a leading `~`, `$NAME` and `${NAME}`; `$$` is a dollar sign."""

    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name and not os.environ.get(name):
            raise InputError(f"${name} is not set here. Set it, or write $$ for a dollar sign")
        return os.environ[name] if name else "$"

    return os.path.expanduser(re.sub(r"\$(?:\$|([A-Za-z_]\w*)|\{(\w+)\})", variable, path))


def integer(lowest: int, highest: int) -> Kind:
    def read(node: Node) -> int:
        value = line(node)
        match = re.fullmatch(r"([+-]?[0-9]{1,18}(?:_[0-9]{3}){0,5})(?:\.0)?", value)
        if not match or not lowest <= int(match[1]) <= highest:
            raise InputError(f"{value!r} will not do. Give a whole number, {lowest} to {highest}")
        return int(match[1])

    return Kind(read, {"type": ("integer", "string"), "minimum": lowest, "maximum": highest})


def choice(*words: str, yes: object, no: object) -> Kind:
    """One of `words`, or a spelling of true or false, which stand for `yes` and `no`."""
    meanings: dict[str, object] = {word: word for word in words}
    meanings |= dict.fromkeys(("true", "yes", "on"), yes)
    meanings |= dict.fromkeys(("false", "no", "off"), no)
    read = partial(_read_choice, meanings, f"Write {', '.join(words)}, true or false")
    return Kind(read, {"type": ("string", "boolean"), "enum": (*meanings, True, False)})


def one_of(*words: str) -> Kind:
    read = partial(_read_choice, {word: word for word in words}, f"Write one of {', '.join(words)}")
    return Kind(read, {"type": ("string",), "enum": words})


def _read_choice(meanings: Mapping[str, object], advice: str, node: Node) -> object:
    value = line(node)
    if value.lower() not in meanings:
        raise InputError(f"{value!r} is not a choice. {did_you_mean(value, meanings) or advice}")
    return meanings[value.lower()]


def duration(words: Mapping[str, object], *, bare_unit_s: int | None = None) -> Kind:
    """A positive duration in seconds, or the meaning of one of `words`."""
    meanings = {meaning: word for word, meaning in reversed(list(words.items()))}
    alternative = f", or {' or '.join(sorted(meanings.values()))}"

    def read(node: Node) -> object:
        value = line(node)
        if value.lower() in words:
            return words[value.lower()]
        try:
            # Do not ask for a unit after 0, which is out of range with any unit.
            seconds = 0 if value == "0" else parse_duration(value, bare_unit_s=bare_unit_s)
        except InputError as error:
            raise InputError(f"{error}{alternative}") from None
        if not 0 < seconds <= _MAX_DURATION_S:
            raise InputError(
                f"{value!r} is out of range. Give more than 0s and up to 3650d{alternative}"
            )
        return seconds

    return Kind(read, {"type": SCALAR, "examples": (*words, "30m", "4h")})


def _size(node: Node) -> int:
    value = line(node)
    size = parse_size(value)
    if not MIB <= size <= _MAX_SIZE_BYTES:
        raise InputError(f"{value!r} is out of range. Give 1M to 1024T; a bare number is MiB")
    return size


def _script(node: Node) -> str | None:
    script = "\n".join(text(item) for item in items(node))
    return script if script.strip() else None


def table(check_name: Callable[[str], None], read: Callable[[Node], str]) -> Kind:
    entry = {"type": (*SCALAR, "null")}
    return Kind(read, {"type": ("object",), "additionalProperties": entry}, check_name)


WORD = Kind(word, TEXT_SCHEMA)
SIZE = Kind(_size, {"type": ("string", "number"), "examples": ("512M", "8G")})
SCRIPT = Kind(_script, LIST_SCHEMA)
PATH = Kind(lambda node: Path(_expand(line(node))), TEXT_SCHEMA)
PATTERNS = Kind(
    lambda node: tuple(os.path.expanduser(line(item)) for item in items(node)), LIST_SCHEMA
)
