"""The `stan` engine: continues a CmdStan `sample` command from the draws that it has written."""

import re
import shlex
from collections.abc import Mapping, Sequence

from ckptorch.sdk import InputError, Installation, JobSpec, Objection, Session, Stage, Traits
from ckptorch_stan import arguments
from ckptorch_stan.driver import FORMAT
from ckptorch_stan.session import StanSession

_EXPANSION = re.compile(r"[$`{*?]")


class StanEngine:
    priority = None
    images_processes = False
    is_exact = False
    advice = "It needs only a model that CmdStan has compiled."

    def installations(self, env: Mapping[str, str]) -> list[Installation]:
        return [Installation("built in", str(FORMAT))]

    def can_restore(self, saved_by: str, version: str) -> bool:
        return int(saved_by) <= int(version)

    def objection(self, spec: JobSpec, traits: Traits) -> Objection | None:
        try:
            _check_command(spec.command)
        except InputError as error:
            return Objection(str(error), fatal=True)
        return None

    def session(self, stage: Stage) -> Session:
        return StanSession(stage)


def _check_command(command: str | Sequence[str]) -> None:
    if not isinstance(command, str):
        arguments.parse(command)
        return
    line = command.strip().replace("\\\n", "")
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";|&<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"The command cannot be split into words: {error}.") from error
    if "\n" in line or any(word and not word.strip(";|&<>") for word in words):
        raise InputError(
            "The stan engine runs one CmdStan command, with no pipe, redirection or second "
            "command. Move those to `setup` or `hooks`, or use `engine: auto`."
        )
    if not _EXPANSION.search(line):  # Otherwise its words are known only once it starts.
        arguments.parse(shlex.split(line, comments=True))
