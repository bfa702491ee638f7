"""Puts a trial's values in the place of `{name}`. They stay text, wherever that place is."""

import re
import shlex
from collections.abc import Mapping

_PLACE = r"(?<!\$)\{(?P<name>[\w.-]+)\}"
_SHELL_PARTS = re.compile(rf"""{_PLACE}|\\.|['"`)]|\$?\(""", re.DOTALL)
_CLOSERS = {"'": "'", '"': '"', "`": "`", "(": ")", "$(": ")"}


def fill(text: str, values: Mapping[str, str]) -> str:
    return re.sub(_PLACE, lambda place: values.get(place["name"], place[0]), text)


def fill_command(
    command: str | tuple[str, ...], values: Mapping[str, str]
) -> str | tuple[str, ...]:
    if isinstance(command, tuple):
        return tuple(fill(word, values) for word in command)
    awaited: list[str] = []

    def replace(part: re.Match[str]) -> str:
        inside = awaited[-1] if awaited else ""
        if part["name"] in values:
            value = values[part["name"]]
            quoted = shlex.quote(value)
            # Step out of the quotes that surround the place, and back in.
            quote = inside if inside in "'\"" and quoted != value else ""
            return f"{quote}{quoted}{quote}"
        if part[0] == inside or (inside == "'" and part[0] == "\\'"):
            awaited.pop()
        elif part[0] in _CLOSERS and inside != "'" and (inside != '"' or part[0] in ("$(", "`")):
            awaited.append(_CLOSERS[part[0]])
        return part[0]

    return _SHELL_PARTS.sub(replace, command)
