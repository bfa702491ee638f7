"""A program that saves and exits on a signal, and is started again to go on."""

import signal
import time

from ckptorch.sdk import (
    STATE_VARIABLE,
    EngineError,
    ImageReader,
    ImageWriter,
    Readiness,
    Stage,
    describe_status,
    wait_until,
)
from ckptorch_signal import tree
from ckptorch_signal.program import Program
from ckptorch_signal.request import SaveRequest

# How long a save waits for a handler before it fails: one that is for a stop, and any other.
_URGENT_WAIT_S = 20.0
_LEISURELY_WAIT_S = 120.0

# Loading data, compiling and warming caches come after the handler, and cannot be seen from here.
_ASSUMED_WARM_UP_S = 30.0

_WIND_DOWN_S = 2.0
_LONGEST_NAP_S = 0.05


class SignalSession:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._program = Program(stage)
        self._signal = signal.Signals[f"SIG{stage.spec.signal.send}"]
        self._saved_status = stage.spec.signal.saved_status
        self._startup_s = 0.0
        # About the command that was launched last:
        self._request: SaveRequest | None = None
        self._deaf_since: float | None = None
        self._listened = self._asked = self._saved = self._offered = False

    @property
    def restart_s(self) -> float:
        return self._startup_s + _ASSUMED_WARM_UP_S

    def start(self) -> None:
        self._launch(resume=False)

    def restore(self, image: ImageReader, timeout: float) -> None:
        self._launch(resume=True)

    def proceed(self) -> Readiness:
        if self._saved:
            if not self._offered:
                self._offered = True
                return "saved"
            self._clear_away(_URGENT_WAIT_S)
            self._launch(resume=True)
        return "ready" if self._listened or self._program.age_s > _LEISURELY_WAIT_S else "unready"

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        """Adds nothing to the image: the core saves the state directory with the job's files."""
        timeout = self._program.patience_s(timeout)
        if not wait_until(self._pursue_save, timeout, _LONGEST_NAP_S):
            raise EngineError(
                f"the program has not exited {timeout:.0f} s after {self._signal.name}. It has to "
                f"exit with status {self._saved_status} once it has saved. If it needs longer to "
                "save, set checkpoint.margin to that time."
            )
        self._clear_away(timeout)
        if not self._program.state() and not self._stage.spec.workers:  # One may save for all.
            self._stage.warn(
                f"The program said that it had saved, but ${STATE_VARIABLE} is empty. Unless it "
                "keeps its state in other files, it starts from its beginning after every save."
            )
        self._offered = True

    def thaw(self) -> None:
        """The restart is left to `proceed`, so that a failed commit is retried without one."""

    def poll(self) -> int | None:
        if self._request and not self._saved:
            self._hear(self._request)
        if self._saved:
            return None
        status = self._program.exit_status()
        if status is None:
            self._look_for_handler()
            return None
        if self._asked:
            self._saved = self._is_save([status])
        elif status == self._saved_status != 0:
            # On its own timer, or a scheduler's signal. With nothing written it would only loop.
            # A rank may have heard of the request from another, which saves for all.
            workers = self._stage.spec.workers
            is_rank = workers is not None and workers.recovery == "group"
            self._saved = is_rank or self._program.state() != self._program.loaded
        if self._saved:
            return None
        # A handler can come and go between two looks, so its absence alone proves nothing.
        failed_early = status > 0 and self._program.resumed and not self._listened
        if failed_early and (complaint := self._program.complaint()):
            raise EngineError(
                f"it {describe_status(status)} before it was ready for {self._signal.name}, so it "
                f"probably cannot load its state: {complaint}"
            )
        return status

    def _launch(self, *, resume: bool) -> None:
        self._request, self._deaf_since = None, time.monotonic()
        self._listened = self._asked = self._saved = self._offered = False
        self._program.launch(resume=resume)
        # Closely at first: a quick end must not be taken for a failure to load.
        wait_until(lambda: self._look_for_handler() or not self._stage.is_running(), 1)

    def _listeners(self) -> list[tree.Member]:
        return tree.listeners(self._stage.container.processes(), self._signal)

    def _look_for_handler(self) -> bool:
        if not self._listened and self._listeners():
            self._listened, self._startup_s = True, self._program.age_s
            self._deaf_since = None
        return self._listened

    def _pursue_save(self) -> bool:
        """Signals once, however often a save is tried: another could interrupt the handler."""
        if self.poll() is not None:
            raise EngineError("the program ended instead of saving")
        if self._saved or self._request:
            return self._saved
        if listeners := self._listeners():
            self._request = SaveRequest(listeners, self._signal)
            self._listened = self._asked = True
            self._deaf_since = None
        elif self._deaf_since is None:
            # It may be on its way out, saved: Python drops its handlers long before it exits.
            self._deaf_since = time.monotonic()
        elif time.monotonic() - self._deaf_since > _URGENT_WAIT_S:
            raise EngineError(
                f"the program has no handler for {self._signal.name} and would die of it, so it "
                "was not sent. Set signal.send to the signal that makes it save, or to `none` if "
                "it saves by itself now and then."
            )
        return False

    def _hear(self, request: SaveRequest) -> None:
        answers = request.answers()
        if answers is None:
            return
        self._saved = self._is_save(answers)
        self._request = None
        request.end_shells() if self._saved else request.release_shells()

    def _is_save(self, statuses: list[int]) -> bool:
        """Judges what followed the signal. A program that had just finished may be among them."""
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
        if self._saved_status == 0 and self._program.state() == self._program.loaded != {}:
            raise EngineError(
                f"it exited with status 0 after {name} but wrote no state, so nothing tells "
                "whether it had finished. Make it save at its end too."
            )
        return True

    def _clear_away(self, timeout: float) -> None:
        """End what the program left running, but let its state and its output be written out."""
        processes, began = self._stage.container.processes, time.monotonic()

        def none_is_left() -> bool:
            if time.monotonic() - began > _WIND_DOWN_S:
                writes = self._program.being_written
                idle = [p for p in processes() if not (tree.reads_pipe(p) or writes([p]))]
                tree.send(idle, signal.SIGKILL)
            return not self._stage.is_running()

        if not wait_until(none_is_left, timeout, _LONGEST_NAP_S):
            raise EngineError(
                f"{timeout:.0f} s after the program exited, processes that it left are still "
                "writing its state or reading a pipe. Make it wait for them."
            )
