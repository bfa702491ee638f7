"""Starts the driver, and asks it where the chains stand."""

import os
import shlex
import signal
import sys
from contextlib import suppress

import psutil

from ckptorch.sdk import (
    EngineError,
    ImageReader,
    ImageWriter,
    InputError,
    Stage,
    format_duration,
    wait_until,
)
from ckptorch_stan.fit import Fit
from ckptorch_stan.workspace import Workspace

_IMAGE = "fit.json"
_ASSUMED_WALLTIME_S = 24 * 3600


class StanSession:
    def __init__(self, stage: Stage) -> None:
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

    def restore(self, image: ImageReader, timeout: float) -> None:
        self._workspace.origin.write_bytes(b"".join(image.stream(_IMAGE)))
        Fit.load(self._workspace.origin)  # A later format is refused here, and not by the driver.
        self._stage.launch(command=self._driver)

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        answer = self._workspace.hold()
        try:
            wait_until(lambda: answer.exists() or not self._stage.is_running(), timeout)
            if not answer.exists():
                raise EngineError("the process that runs CmdStan did not report its state")
            self._check_progress(Fit.load(answer))
            self._signal_all(signal.SIGSTOP)
            (self._stage.image / _IMAGE).write_bytes(answer.read_bytes())
            image.add_directory(self._stage.image)
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        self._workspace.release()
        self._signal_all(signal.SIGCONT)

    def poll(self) -> int | None:
        status = self._stage.exit_status()
        if status and self._workspace.refusal.exists():
            raise InputError(os.fsdecode(self._workspace.refusal.read_bytes()))
        return status

    def _check_progress(self, fit: Fit) -> None:
        """Checkpoints that hold nothing new would requeue the job for ever."""
        if fit.idle_s > (self._stage.spec.walltime_s or _ASSUMED_WALLTIME_S):
            raise EngineError(
                "CmdStan writes no draw within an allocation. Give the job more than "
                f"{format_duration(self._stage.spec.walltime_s or _ASSUMED_WALLTIME_S)} of "
                "walltime, lower `thin`, or use `engine: auto`."
            )

    def _signal_all(self, number: signal.Signals) -> None:
        for process in self._stage.container.processes():
            with suppress(psutil.Error):
                process.send_signal(number)
