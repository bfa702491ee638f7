"""Checks and chooses job names, which also name a directory and a job in a scheduler's queue."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from ckptorch.errors import InputError

# A file name may have 255 bytes; this leaves room for an array's `.TASK` and other suffixes.
MAX_NAME_BYTES = 128

_INTERPRETER = re.compile(
    r"(python|pypy|Rscript|R|julia|perl|ruby|node|lua|octave|java|sh|bash|dash|zsh|ksh)[0-9.]*"
)
_INLINE_CODE = re.compile(r"-[a-z]?c|-e|--eval")
_OPTIONS_WITH_VALUE = ("-W", "-X", "-t", "-p", "-o", "-cp", "--threads")


def check_name(name: str) -> str:
    if not name.strip():
        cause = "is empty"
    elif "/" in name or "\\" in name:
        cause = "holds a slash"
    elif not all(map(_is_visible, name)):
        cause = "holds a control or invisible character"
    elif name[0] in ".-":
        cause = "starts with a dot or a dash"
    elif name != name.strip():
        cause = "starts or ends with a space"
    elif len(name.encode()) > MAX_NAME_BYTES:
        cause = f"is longer than {MAX_NAME_BYTES} bytes"
    else:
        return name
    raise InputError(f"{name[:200]!r} {cause}, so it cannot name a job. Try {valid_name(name)!r}")


def plain_spaces(name: str) -> str:
    """Replace no-break spaces, which look like spaces but would make the name hard to type."""
    return re.sub("[\xa0\u202f\u3000]", " ", name)


def valid_name(text: str) -> str:
    """The valid name nearest to `text`."""
    text = plain_spaces(text)
    name = "".join(c if _is_visible(c) and c not in "/\\" else "-" for c in text).lstrip(".- ")
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").rstrip() or "job"


def _is_visible(character: str) -> bool:
    # Some scripts and emoji are written with joiners.
    return character.isprintable() or character in "\u200c\u200d"


def name_for_command(command: Sequence[str]) -> str:
    """Name a job after its program, or after the script if the program is an interpreter."""
    program = PurePath(command[0])
    if not _INTERPRETER.fullmatch(program.name):
        return valid_name(program.stem)
    arguments = iter(command[1:])
    for argument in arguments:
        if _INLINE_CODE.fullmatch(argument):
            break
        if argument == "-m":
            return valid_name(next(arguments, program.name))
        if argument in _OPTIONS_WITH_VALUE:
            next(arguments, None)
        elif not argument.startswith("-") and argument not in ("CMD", "BATCH"):
            return valid_name(PurePath(argument).stem)
    return valid_name(program.name)
