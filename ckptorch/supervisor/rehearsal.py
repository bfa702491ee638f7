"""Decides when to rehearse a restore beside the live job, and records the result."""

import subprocess
import time
from contextlib import suppress

import psutil

from ckptorch.base import host
from ckptorch.base.paths import remove_tree
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.runtime import rehearsal
from ckptorch.runtime.processes import EngineSetup
from ckptorch.runtime.scratch import scratch_path
from ckptorch.sdk import registry

_AT_MOST_EVERY_S = 30 * 60
_MOST_OVERHEAD = 0.01
_OWN_MEMORY = 256 << 20
_FIXED_COST_S = 5.0
_COST_IN_SAVES = 4


class Rehearsals:
    def __init__(self, job: JobDirectory, journal: Journal, engine: EngineSetup) -> None:
        self._job = job
        self._journal = journal
        self._engine = engine
        self._policy = job.spec.checkpoint.rehearse
        self._possible = registry.engine(engine.name).images_processes
        self._process: subprocess.Popen[bytes] | None = None
        self._number = 0
        self._second_try = False
        self._began = time.monotonic()
        proven = any(kept.proven for kept in journal.state.checkpoints.values())
        self._next = self._began + (_AT_MOST_EVERY_S if proven else 0)

    @property
    def running(self) -> bool:
        return self._process is not None

    def consider(self, number: int, time_left_s: float | None) -> None:
        """Begin to rehearse a new checkpoint, if one is due and there is room."""
        due = self._policy == "always" or (
            self._policy == "auto" and time.monotonic() >= self._next
        )
        if self.running or not (due and self._possible):
            return
        state = self._journal.state
        saved = state.checkpoints[number].saved
        cost_s = _FIXED_COST_S + _COST_IN_SAVES * state.history[0].durable_s
        if time_left_s is not None and time_left_s < cost_s:
            return
        scratch = scratch_path(self._job)
        disk = saved.logical_bytes  # For the trial's own checkpoint.
        memory = saved.memory_bytes * 1.25 + (disk if host.is_memory_backed(scratch) else 0)
        if host.memory_headroom() < memory + _OWN_MEMORY or host.free_bytes(scratch) < 2 * disk:
            if not any(kept.proven for kept in state.checkpoints.values()):
                self._journal.warn(
                    "Checkpoints are unproven until the first restore: there is not enough "
                    "memory or scratch space for a trial beside the job."
                )
            return
        self._number, self._second_try = number, False
        self._begin()

    def poll(self) -> str | None:
        """The reason, once a checkpoint has failed its trial twice."""
        if not self._process:
            return None
        if self._process.poll() is None:
            room = min(host.memory_headroom(), host.free_bytes(self._job.checkpoints))
            if room < _OWN_MEMORY / 2:
                self.abort()
            return None
        verdict = rehearsal.read_verdict(self._finish())
        now = time.monotonic()
        self._next = now + max(_AT_MOST_EVERY_S, (now - self._began) / _MOST_OVERHEAD)
        if verdict.outcome == "proven":
            self._journal.record(e.Proven(self._number, "rehearsal"))
        elif verdict.outcome == "no sandbox":
            self._possible = False
            self._journal.warn(
                "Checkpoints are unproven until the first restore: no sandbox for a trial is "
                f"possible here ({verdict.reason})."
            )
        elif not self._second_try:
            self._second_try = True
            self._begin()
        elif verdict.outcome == "inconclusive":
            self._journal.warn(f"Checkpoint {self._number} is unproven: {verdict.reason}")
        else:
            self._journal.record(e.Setback("rehearsal", verdict.reason, self._number))
            return verdict.reason
        return None

    def abort(self) -> None:
        if self._process:
            # The child is the sandbox's PID 1, and its parent ends once all in there are gone.
            with suppress(psutil.Error):
                outer = psutil.Process(self._process.pid)
                for process in outer.children() or [outer]:
                    process.kill()
            self._finish()

    def _begin(self) -> None:
        self._began = time.monotonic()
        self._process = rehearsal.begin(self._job.path, self._number, self._engine)

    def _finish(self) -> bytes:
        assert self._process and self._process.stdout
        with self._process:
            output = self._process.stdout.read()
        self._process = None
        remove_tree(scratch_path(self._job) / "sandbox")
        return output
