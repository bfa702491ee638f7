"""The job's program and its state directory, as both kinds of session see them."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from ckptorch.sdk import STATE_VARIABLE, EngineError, Stage, log_tail
from ckptorch.sdk.engine_tools import files_being_written

# `> FILE` or `tee FILE`. Looked for only outside quotes, where code may have a > of its own.
_TRUNCATION = re.compile(r"(?:(?<![>-])>|\btee\s)\s*(?![\s>&(-]|/dev/)[^\s;|&)]+")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|(?<!\S)#.*""")

StateListing = dict[str, tuple[int, int, int]]
"""The inode, size and change time of each file in the state directory."""


class Program:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._launched = time.monotonic()
        self._stderr = stage.state_dir.with_name("stderr")
        self._stderr_at_launch = 0
        self.resumed = False
        self.state_at_launch: StateListing = {}
        """The state that the running command was started with."""

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._launched

    def launch(self, *, resume: bool) -> None:
        stage = self._stage
        stage.state_dir.mkdir(mode=0o700, exist_ok=True)
        self.resumed, self.state_at_launch = resume, self.state()
        self._stderr_at_launch = self._stderr_size()
        command = stage.spec.signal.resume if resume else None
        if not resume:
            self._warn_of_truncation()
        stage.launch(command=command, env={STATE_VARIABLE: str(stage.state_dir)})
        self._launched = time.monotonic()

    def exit_status(self) -> int | None:
        running = self._stage.is_running()
        status = self._stage.exit_status()
        if status is None and not running:
            raise EngineError("its processes vanished without an exit status")
        return status

    def last_error(self) -> str | None:
        """The last line of stderr, if the running command wrote it."""
        is_new = self._stderr_size() > self._stderr_at_launch
        return log_tail(self._stderr, 1) if is_new else None

    def state(self) -> StateListing:
        listing = {}
        for directory, _, names in os.walk(self._stage.state_dir):
            for path in (os.path.join(directory, name) for name in names):
                with suppress(FileNotFoundError):
                    status = os.lstat(path)
                    listing[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return listing

    def being_written(self, processes: Iterable[psutil.Process]) -> list[str]:
        """The state's files that these have open or mapped for writing."""
        return files_being_written((each.pid for each in processes), self._stage.state_dir)

    def save_timeout_s(self, usual_s: float) -> float:
        """The usual time, or checkpoint.margin if that is longer."""
        margin_s = self._stage.spec.checkpoint.margin_s
        return usual_s if margin_s == "auto" else max(usual_s, margin_s)

    def _warn_of_truncation(self) -> None:
        again = self._stage.spec.signal.resume or self._stage.spec.command
        if isinstance(again, str) and (found := _TRUNCATION.search(_QUOTED.sub("...", again))):
            self._stage.warn(
                f"The command starts again after each save, and `{found[0]}` will then empty that "
                "file. To keep what it holds, write `>>` or `tee -a`."
            )

    def _stderr_size(self) -> int:
        return self._stderr.stat().st_size if self._stderr.exists() else 0
