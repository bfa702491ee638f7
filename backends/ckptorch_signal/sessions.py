"""The two ways in which a program can save itself: on a signal, or on a timer of its own."""

import signal
import time

import psutil

from ckptorch import sdk
from ckptorch.sdk import STATE_VARIABLE, EngineError, describe_status, wait_until
from ckptorch.sdk.engine_tools import send_signal
from ckptorch_signal.processes import ProcessNode, SaveRequest, find_handlers, reads_pipe, stop
from ckptorch_signal.program import Program, StateListing

# How long a save waits for the program to install a handler before it fails.
_HANDLER_TIMEOUT_S = 20.0
# How long after a launch the saves that are not urgent are put off, if there is no handler yet.
_STARTUP_TIMEOUT_S = 120.0

# Loading data, compiling and warming caches come after the handler, and cannot be seen from here.
_ASSUMED_WARM_UP_S = 30.0

_LEFTOVER_GRACE_S = 2.0
_LEFTOVER_TIMEOUT_S = 20.0
_POLL_S = 0.05

# A save may be several files, none of which is open between one and the next.
_QUIET_S = 1.0
_QUIET_TIMEOUT_S = 10.0
_WARN_AFTER_S = 300.0


class SignalSession:
    """For a program that saves and exits on a signal, and is then started again."""

    def __init__(self, stage: sdk.Stage) -> None:
        self._stage = stage
        self._program = Program(stage)
        self._signal = signal.Signals[f"SIG{stage.spec.signal.send}"]
        self._saved_status = stage.spec.signal.saved_status
        self._startup_s = 0.0
        # About the command that was launched last:
        self._request: SaveRequest | None = None
        self._no_handler_since: float | None = None
        self._handler_seen = self._signal_sent = self._saved = self._save_reported = False

    @property
    def restart_s(self) -> float:
        return self._startup_s + _ASSUMED_WARM_UP_S

    def start(self) -> None:
        self._launch(resume=False)

    def restore(self, image: sdk.ImageReader, timeout: float) -> None:
        self._launch(resume=True)

    def proceed(self) -> sdk.Readiness:
        if self._saved:
            if not self._save_reported:
                self._save_reported = True
                return "saved"
            self._end_leftover_processes(_LEFTOVER_TIMEOUT_S)
            self._launch(resume=True)
        is_ready = self._handler_seen or self._program.age_s > _STARTUP_TIMEOUT_S
        return "ready" if is_ready else "unready"

    def freeze(self, image: sdk.ImageWriter, timeout: float) -> None:
        """Adds nothing to the image: the core saves the state directory with the job's files."""
        timeout = self._program.save_timeout_s(timeout)
        if not wait_until(self._signal_and_check_saved, timeout, _POLL_S):
            raise EngineError(
                f"the program has not exited {timeout:.0f} s after {self._signal.name}. It has to "
                f"exit with status {self._saved_status} once it has saved. If it needs longer to "
                "save, set checkpoint.margin to that time."
            )
        self._end_leftover_processes(timeout)
        if not self._program.state() and not self._stage.spec.workers:  # One may save for all.
            self._stage.warn(
                f"The program said that it had saved, but ${STATE_VARIABLE} is empty. Unless it "
                "keeps its state in other files, it starts from its beginning after every save."
            )
        self._save_reported = True

    def thaw(self) -> None:
        """The restart is left to `proceed`, so that a failed commit is retried without one."""

    def poll(self) -> int | None:
        if self._request and not self._saved:
            self._collect_reply(self._request)
        if self._saved:
            return None
        status = self._program.exit_status()
        if status is None:
            self._look_for_handler()
            return None
        if self._signal_sent:
            self._saved = self._means_saved([status])
        elif status == self._saved_status != 0:
            # It saved on its own timer, or on a scheduler's signal. That counts only if it wrote
            # new state, or it would restart for ever. In a group, another rank may write for all.
            workers = self._stage.spec.workers
            is_rank = workers is not None and workers.recovery == "group"
            self._saved = is_rank or self._program.state() != self._program.state_at_launch
        if self._saved:
            return None
        # A handler can come and go between two polls, so its absence alone proves nothing.
        failed_early = status > 0 and self._program.resumed and not self._handler_seen
        if failed_early and (last_error := self._program.last_error()):
            raise EngineError(
                f"it {describe_status(status)} before it was ready for {self._signal.name}, so it "
                f"probably cannot load its state: {last_error}"
            )
        return status

    def _launch(self, *, resume: bool) -> None:
        self._request, self._no_handler_since = None, time.monotonic()
        self._handler_seen = self._signal_sent = self._saved = self._save_reported = False
        self._program.launch(resume=resume)
        # Poll often at first, so that a quick exit is not mistaken for a failure to load the state.
        wait_until(lambda: self._look_for_handler() or not self._stage.is_running(), 1)

    def _find_handlers(self) -> list[ProcessNode]:
        return find_handlers(self._stage.container.processes(), self._signal)

    def _look_for_handler(self) -> bool:
        if not self._handler_seen and self._find_handlers():
            self._handler_seen, self._startup_s = True, self._program.age_s
            self._no_handler_since = None
        return self._handler_seen

    def _signal_and_check_saved(self) -> bool:
        """Send the signal only once, even if a save is retried: a second could interrupt it."""
        if self.poll() is not None:
            raise EngineError("the program ended instead of saving")
        if self._saved or self._request:
            return self._saved
        if handlers := self._find_handlers():
            self._request = SaveRequest(handlers, self._signal)
            self._handler_seen = self._signal_sent = True
            self._no_handler_since = None
        elif self._no_handler_since is None:
            # It may have saved and be exiting: Python drops its handlers long before it exits.
            self._no_handler_since = time.monotonic()
        elif time.monotonic() - self._no_handler_since > _HANDLER_TIMEOUT_S:
            raise EngineError(
                f"the program has no handler for {self._signal.name} and would die of it, so it "
                "was not sent. Set signal.send to the signal that makes it save, or to `none` if "
                "it saves by itself now and then."
            )
        return False

    def _collect_reply(self, request: SaveRequest) -> None:
        statuses = request.exit_statuses()
        if statuses is None:
            return
        self._saved = self._means_saved(statuses)
        self._request = None
        if self._saved:
            request.kill_shells()
        else:
            request.continue_shells()

    def _means_saved(self, statuses: list[int]) -> bool:
        """Whether these exits after the signal mean a save. The program may just have finished."""
        name = self._signal.name
        if {-self._signal, 128 + self._signal}.difference([self._saved_status]) & {*statuses}:
            raise EngineError(
                f"it died of {name} instead of saving. Make it write its state under "
                f"${STATE_VARIABLE} and exit with status {self._saved_status}, or correct "
                "signal.send."
            )
        if self._saved_status not in statuses or not {*statuses} <= {0, self._saved_status}:
            if {*statuses} == {0}:
                self._stage.warn(
                    f"The program exited with status 0 after {name}, which was taken for its end. "
                    "If that is how it says that it has saved, set signal.saved_status to 0."
                )
            return False
        if self._saved_status == 0 and self._program.state() == self._program.state_at_launch != {}:
            raise EngineError(
                f"it exited with status 0 after {name} but wrote no state, so nothing tells "
                "whether it had finished. Make it save at its end too."
            )
        return True

    def _end_leftover_processes(self, timeout: float) -> None:
        """End what the program left running, but let its state and its output be written out."""
        processes, began = self._stage.container.processes, time.monotonic()

        def none_is_left() -> bool:
            if time.monotonic() - began > _LEFTOVER_GRACE_S:
                writes = self._program.being_written
                idle = [p for p in processes() if not (reads_pipe(p) or writes([p]))]
                send_signal(idle, signal.SIGKILL)
            return not self._stage.is_running()

        if not wait_until(none_is_left, timeout, _POLL_S):
            raise EngineError(
                f"{timeout:.0f} s after the program exited, processes that it left are still "
                "writing its state or reading a pipe. Make it wait for them."
            )


class PeriodicSession:
    """For a program that handles no signal, and saves by itself now and then.

    A checkpoint needs new state that has not changed for a while, and has no file open for writing.
    """

    restart_s = 0.0

    def __init__(self, stage: sdk.Stage) -> None:
        self._stage = stage
        self._program = Program(stage)
        self._committed: StateListing = {}
        self._captured: StateListing | None = None
        self._seen: StateListing = {}
        self._seen_at = 0.0
        self._obstacle: str | None = None
        self._should_warn = True
        self._stopped: list[psutil.Process] = []

    def start(self) -> None:
        self._launch(resume=False)

    def restore(self, image: sdk.ImageReader, timeout: float) -> None:
        self._launch(resume=True)

    def proceed(self) -> sdk.Readiness:
        if self._captured is not None:  # Not earlier, because a failed commit is retried.
            self._committed, self._captured = self._captured, None
        if not (obstacle := self._current_obstacle()):
            self._should_warn = False
            return "ready"
        if self._should_warn and self._program.age_s > _WARN_AFTER_S:
            self._should_warn = False
            self._stage.warn(f"There is nothing to checkpoint yet: {obstacle}")
        return "unready"

    def freeze(self, image: sdk.ImageWriter, timeout: float) -> None:
        if not wait_until(self._stop_if_saved, self._program.save_timeout_s(_QUIET_TIMEOUT_S), 0.1):
            raise EngineError(self._obstacle or "the program's processes do not stop")

    def thaw(self) -> None:
        send_signal(self._stopped, signal.SIGCONT)
        self._stopped = []

    def poll(self) -> int | None:
        return self._program.exit_status()

    def _launch(self, *, resume: bool) -> None:
        self._program.launch(resume=resume)
        self._committed = self._seen = self._program.state_at_launch
        self._seen_at = time.monotonic()

    def _current_obstacle(self) -> str | None:
        """Why no checkpoint can be taken now, or None. Reads the directory once per `_QUIET_S`."""
        if time.monotonic() - self._seen_at >= _QUIET_S:
            self._obstacle = self._rescan()
        return self._nothing_new(self._seen) or self._obstacle

    def _rescan(self) -> str | None:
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
                f"${STATE_VARIABLE} is never left alone for {2 * _QUIET_S:.0f} s. Save less often."
            )
        return None

    def _nothing_new(self, state: StateListing) -> str | None:
        if state == self._committed or not state:
            return f"the program has written nothing new under ${STATE_VARIABLE}."
        return None

    def _stop_if_saved(self) -> bool:
        if self.poll() is not None:
            raise EngineError("the program has ended")
        if reason := self._nothing_new(self._program.state()):
            raise EngineError(reason)
        if self._current_obstacle():
            return False
        closed = self._stop_all() and not self._program.being_written(self._stopped)
        if closed and self._program.state() == self._seen:
            self._captured = self._seen
            return True
        self.thaw()
        return False

    def _stop_all(self) -> bool:
        while running := [p for p in self._stage.container.processes() if p not in self._stopped]:
            self._stopped += running
            if not stop(running):
                return False
        return True
