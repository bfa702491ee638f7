"""Runs the program through the real supervisor, one short allocation after another."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ckptorch.check.outputs import Outputs, Stamp
from ckptorch.check.run import Order, Run, Trouble
from ckptorch.errors import InputError
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.narration import narrate
from ckptorch.runtime import environment, selection
from ckptorch.supervisor.allocation import supervise

_TICK_S = 0.01
_LOOK_EVERY_S = 0.2


def run_in_cycles(job: JobDirectory, order: Order, outputs: Outputs) -> Run:
    try:
        selection.choose(job.spec, environment.prepare(job.spec))
    except selection.NoEngineError as error:
        return Run(trouble=Trouble("unavailable", str(error).removeprefix("No usable engine. ")))
    except InputError as error:
        reason = str(error).removeprefix("No engine can carry this job. ")
        return Run(trouble=Trouble("unsupported", reason))
    return _Cycles(job, order, outputs).run()


class _Cycles:
    def __init__(self, job: JobDirectory, order: Order, outputs: Outputs) -> None:
        self._job = job
        self._order = order
        self._outputs = outputs
        self._journal = job.journal()
        self._run = Run()
        self._running_since: float | None = None
        self._stamps_at_stop: dict[str, Stamp] = {}
        self._unsaved_since: float | None = None
        """None while a save is under way."""

    def run(self) -> Run:
        run, state, began = self._run, self._journal.state, time.monotonic()
        signal.signal(signal.SIGUSR1, lambda *_: None)  # It may come as an allocation ends.
        for cycle in range(self._order.stops + 1):
            self._allocate(is_last=cycle == self._order.stops)
            if run.trouble or state.phase != "paused":
                break
            self._stamps_at_stop = self._outputs.stamps()
            if cycle == 0:
                run.sizes_at_first_save = {n: size for n, (size, _) in self._stamps_at_stop.items()}
        if state.phase == "failed" and state.exit_code is None:
            self._fail(state.reason or "")
        run.status, run.warnings = state.exit_code, state.warnings
        run.elapsed_s = time.monotonic() - began
        return run

    def _allocate(self, *, is_last: bool) -> None:
        over, self._running_since, self._unsaved_since = threading.Event(), None, None
        with ThreadPoolExecutor(1) as pool:
            steering = pool.submit(self._steer, over, is_last)
            try:
                supervise(self._job, None, None, lambda _: True)
            finally:
                over.set()
        steering.result()
        self._read_journal()

    def _steer(self, over: threading.Event, is_last: bool) -> None:
        """Ends the allocation, as a scheduler would."""
        warned, tick_s = False, _TICK_S
        while not over.wait(tick_s):
            self._read_journal()
            ran_s = time.monotonic() - self._running_since if self._running_since else -1
            if ran_s >= self._order.slice_s and not (is_last or warned):
                os.kill(os.getpid(), signal.SIGUSR1)
                warned = True
            if is_last and self._is_save_due():
                self._unsaved_since = None
                self._job.requests.post("checkpoint")
            if ran_s >= self._order.slice_s and is_last:
                tick_s = _LOOK_EVERY_S
            if self._run.trouble or (is_last and self._has_run_enough(ran_s)):
                self._job.requests.post("cancel")
                return

    def _is_save_due(self) -> bool:
        since, every_s = self._unsaved_since, self._order.save_every_s
        return bool(since and every_s and time.monotonic() - since >= every_s)

    def _has_run_enough(self, ran_s: float) -> bool:
        order = self._order
        if ran_s >= order.slice_s and order.goal_bytes is not None:
            stamps = self._outputs.stamps()
            written = sum(size for size, _ in stamps.values())
            if stamps != self._stamps_at_stop or written >= order.goal_bytes:
                return True
        if ran_s >= order.last_s:
            stall = "did not end" if order.goal_bytes is None else "wrote nothing"
            self._fail(f"it {stall} in {ran_s:.0f} s after its last restore, unlike a plain run")
        return False

    def _read_journal(self) -> None:
        for event in self._journal.catch_up():
            match event:
                case e.Started():
                    self._running_since = time.monotonic()
                case e.Restored():
                    self._running_since = self._unsaved_since = time.monotonic()
                    self._run.restores_s.append(event.seconds)
                case e.Saved():
                    self._run.saves.append(event)
                    self._unsaved_since = time.monotonic()
                    self._running_since = (self._running_since or 0) + event.pause_s
                case e.Setback():
                    self._fail(narrate(event) or "")

    def _fail(self, reason: str) -> None:
        self._run.trouble = self._run.trouble or Trouble("fails", reason)
