"""The `stan` engine: continues a CmdStan `sample` command from the draws that it has written."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence

from ckptorch import sdk
from ckptorch.sdk import EngineError, InputError, format_duration, wait_until
from ckptorch.sdk.engine_tools import send_signal
from ckptorch_stan import arguments
from ckptorch_stan.driver import FORMAT, Fit, Workspace

_IMAGE = "fit.json"
_ASSUMED_WALLTIME_S = 24 * 3600
_EXPANSION = re.compile(r"[$`{*?]")


class StanEngine:
    priority = None
    images_processes = False
    is_exact = False
    advice = "It needs only a model that CmdStan has compiled."

    def installations(self, env: Mapping[str, str]) -> list[sdk.Installation]:
        return [sdk.Installation("built in", str(FORMAT))]

    def can_restore(self, saved_by: str, version: str) -> bool:
        return int(saved_by) <= int(version)

    def objection(self, spec: sdk.JobSpec, traits: sdk.Traits) -> sdk.Objection | None:
        try:
            _check_command(spec.command)
        except InputError as error:
            return sdk.Objection(str(error), fatal=True)
        return None

    def session(self, stage: sdk.Stage) -> sdk.Session:
        return StanSession(stage)


class StanSession:
    """Starts the driver, and asks it for the state of the chains at each checkpoint."""

    def __init__(self, stage: sdk.Stage) -> None:
        self._stage = stage
        self._workspace = Workspace(stage.workspace)
        # The job's PYTHONPATH and PYTHONHOME may be meant for another Python.
        path = [os.path.abspath(each) for each in sys.path if each]
        code = f"import sys; sys.path = {path!r}; from {__package__}.driver import main; main()"
        self._driver = [sys.executable, "-E", "-c", code, str(stage.workspace)]

    def start(self) -> None:
        command = self._stage.spec.command
        if isinstance(command, str):
            # The shell expands its words this once. Checkpoints keep the result.
            self._stage.launch(command=f"exec {shlex.join(self._driver)} {command.strip()}")
        else:
            self._stage.launch(command=[*self._driver, *command])

    def restore(self, image: sdk.ImageReader, timeout: float) -> None:
        self._workspace.restored_fit.write_bytes(b"".join(image.stream(_IMAGE)))
        Fit.load(self._workspace.restored_fit)  # Refuse a later format before the driver starts.
        self._stage.launch(command=self._driver)

    def freeze(self, image: sdk.ImageWriter, timeout: float) -> None:
        reply = self._workspace.request_pause()
        try:
            wait_until(lambda: reply.exists() or not self._stage.is_running(), timeout)
            if not reply.exists():
                raise EngineError("the process that runs CmdStan did not report its state")
            self._check_progress(Fit.load(reply))
            send_signal(self._stage.container.processes(), signal.SIGSTOP)
            (self._stage.image / _IMAGE).write_bytes(reply.read_bytes())
            image.add_directory(self._stage.image)
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        self._workspace.end_pause()
        send_signal(self._stage.container.processes(), signal.SIGCONT)

    def poll(self) -> int | None:
        status = self._stage.exit_status()
        if status and self._workspace.error.exists():
            raise InputError(os.fsdecode(self._workspace.error.read_bytes()))
        return status

    def _check_progress(self, fit: Fit) -> None:
        """Checkpoints that hold no new draws would requeue the job for ever."""
        walltime_s = self._stage.spec.walltime_s or _ASSUMED_WALLTIME_S
        if fit.idle_s > walltime_s:
            raise EngineError(
                "CmdStan writes no draw within an allocation. Give the job more than "
                f"{format_duration(walltime_s)} of walltime, lower `thin`, or use `engine: auto`."
            )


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
