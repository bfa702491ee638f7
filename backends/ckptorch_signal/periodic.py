"""A program that knows no signal, and saves by itself now and then."""

import signal
import time

import psutil

from ckptorch.sdk import (
    STATE_VARIABLE,
    EngineError,
    ImageReader,
    ImageWriter,
    Readiness,
    Stage,
    wait_until,
)
from ckptorch_signal import tree
from ckptorch_signal.program import Listing, Program

# A save may be several files, none of which is open between one and the next.
_REST_S = 1.0
_WAIT_FOR_REST_S = 10.0
_WARN_AFTER_S = 300.0


class PeriodicSession:
    """A checkpoint needs new state that has been at rest for a while, with no file of it open."""

    restart_s = 0.0

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._program = Program(stage)
        self._committed: Listing = {}
        self._captured: Listing | None = None
        self._seen: Listing = {}
        self._seen_at = 0.0
        self._obstacle: str | None = None
        self._should_warn = True
        self._halted: list[psutil.Process] = []

    def start(self) -> None:
        self._launch(resume=False)

    def restore(self, image: ImageReader, timeout: float) -> None:
        self._launch(resume=True)

    def proceed(self) -> Readiness:
        if self._captured is not None:  # Only now, because a failed commit is tried again.
            self._committed, self._captured = self._captured, None
        if not (obstacle := self._look()):
            self._should_warn = False
            return "ready"
        if self._should_warn and self._program.age_s > _WARN_AFTER_S:
            self._should_warn = False
            self._stage.warn(f"There is nothing to checkpoint yet: {obstacle}")
        return "unready"

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        if not wait_until(self._capture, self._program.patience_s(_WAIT_FOR_REST_S), 0.1):
            raise EngineError(self._obstacle or "the program's processes do not stop")

    def thaw(self) -> None:
        tree.send(self._halted, signal.SIGCONT)
        self._halted = []

    def poll(self) -> int | None:
        return self._program.exit_status()

    def _launch(self, *, resume: bool) -> None:
        self._program.launch(resume=resume)
        self._committed = self._seen = self._program.loaded
        self._seen_at = time.monotonic()

    def _look(self) -> str | None:
        """What stands in the way of a checkpoint. Reads the directory once per `_REST_S`."""
        if time.monotonic() - self._seen_at >= _REST_S:
            self._obstacle = self._examine()
        return self._nothing_new(self._seen) or self._obstacle

    def _examine(self) -> str | None:
        before, self._seen = self._seen, self._program.state()
        self._seen_at = time.monotonic()
        if self._seen == self._committed:
            return None
        if files := self._program.being_written(self._stage.container.processes()):
            return (
                f"{files[0]} is open for writing. A file that stays open, such as a log, belongs "
                f"outside ${STATE_VARIABLE}."
            )
        if self._seen != before:
            return (
                f"${STATE_VARIABLE} is never left alone for {2 * _REST_S:.0f} s. Save less often."
            )
        return None

    def _nothing_new(self, state: Listing) -> str | None:
        if state == self._committed or not state:
            return f"the program has written nothing new under ${STATE_VARIABLE}."
        return None

    def _capture(self) -> bool:
        if self.poll() is not None:
            raise EngineError("the program has ended")
        if reason := self._nothing_new(self._program.state()):
            raise EngineError(reason)
        if self._look():
            return False
        closed = self._halt() and not self._program.being_written(self._halted)
        if closed and self._program.state() == self._seen:
            self._captured = self._seen
            return True
        self.thaw()
        return False

    def _halt(self) -> bool:
        while running := [p for p in self._stage.container.processes() if p not in self._halted]:
            self._halted += running
            if not tree.halt(running):
                return False
        return True
