"""Starts the driver, and asks it for the state of the chains at each checkpoint."""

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
from ckptorch_stan.driver import Fit, Workspace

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
        self._workspace.restored_fit.write_bytes(b"".join(image.stream(_IMAGE)))
        Fit.load(self._workspace.restored_fit)  # Refuse a later format before the driver starts.
        self._stage.launch(command=self._driver)

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        reply = self._workspace.request_pause()
        try:
            wait_until(lambda: reply.exists() or not self._stage.is_running(), timeout)
            if not reply.exists():
                raise EngineError("the process that runs CmdStan did not report its state")
            self._check_progress(Fit.load(reply))
            self._signal_all(signal.SIGSTOP)
            (self._stage.image / _IMAGE).write_bytes(reply.read_bytes())
            image.add_directory(self._stage.image)
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        self._workspace.end_pause()
        self._signal_all(signal.SIGCONT)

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

    def _signal_all(self, number: signal.Signals) -> None:
        for process in self._stage.container.processes():
            with suppress(psutil.Error):
                process.send_signal(number)
