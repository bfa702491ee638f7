"""Input as a tree of text in which every node knows where it was written.

No value has a type yet: `4:00:00`, `no` and `010` stay as typed until a key gives them meaning.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from difflib import get_close_matches
from numbers import Number

from ckptorch.errors import InputError

MAX_DEPTH = 20


@dataclass(frozen=True)
class Place:
    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")


@dataclass(frozen=True)
class Text:
    place: Place
    value: str
    quoted: bool = False


@dataclass(frozen=True)
class Items:
    place: Place
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Table:
    place: Place
    entries: tuple[tuple[Text, "Node"], ...]


Node = Text | Items | Table


def is_null(node: Node) -> bool:
    return isinstance(node, Text) and not node.quoted and node.value.lower() in ("", "null", "~")


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    matches = get_close_matches(word.lower(), list(choices), n=1, cutoff=0.7)
    return f"Did you mean {matches[0]!r}?" if matches else None


def from_python(value: object, place: Place, depth: int = 0) -> Node:
    """The tree that the same values would give if they were written in a file."""
    if depth > MAX_DEPTH:
        raise place.error(f"values are nested more than {MAX_DEPTH} deep. Flatten them")
    if value is None:
        return Text(place, "")
    if isinstance(value, Mapping):
        entries = (
            (Text(place, str(key)), from_python(item, place, depth + 1))
            for key, item in value.items()
        )
        return Table(place, tuple(entries))
    if isinstance(value, list | tuple | range):
        if any(item is None for item in value):
            raise place.error(f"the list {value!r} holds None. Remove it, or give text")
        return Items(place, tuple(from_python(item, place, depth + 1) for item in value))
    if isinstance(value, timedelta):
        return Text(place, f"{value.total_seconds():f}s", quoted=True)
    if isinstance(value, os.PathLike):
        return Text(place, os.fsdecode(value), quoted=True)
    if isinstance(value, str | Number):
        return Text(place, str(value), quoted=True)
    raise place.error(
        f"cannot use a value of type {type(value).__name__}. "
        "Give text, a number, a path, a timedelta, a list or a dict"
    )
