"""The job's own process:  driver WORKSPACE [COMMAND...]

It runs under the launcher, so the files that it writes are saved and rolled back with the job.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from ckptorch.sdk import CkptorchError, wait_until
from ckptorch_stan.fit import Fit
from ckptorch_stan.sampler import Sampler
from ckptorch_stan.workspace import Workspace

_TICK_S = 0.02


class Driver:
    def __init__(self, fit: Fit, workspace: Workspace) -> None:
        fit.check_inputs()
        self._fit = fit
        self._workspace = workspace
        self._samplers = [Sampler(fit.command, chain) for chain in fit.chains]
        threads = int(fit.command.given.get("num_threads") or os.getenv("STAN_NUM_THREADS") or 1)
        threads = threads if threads > 0 else len(os.sched_getaffinity(0))
        self._at_once = min(threads, len(fit.chains))
        self._threads_each = threads // self._at_once
        self._rows = self._count_rows()
        self._idle_since = time.monotonic() - fit.idle_s

    def run(self) -> int:
        """Returns the status of the first CmdStan process that fails, or 0."""
        try:
            while running := [s for s in self._samplers if not s.chain.finished][: self._at_once]:
                if status := self._step(running):
                    return status if status > 0 else 128 - status
            return 0
        finally:
            for sampler in self._samplers:
                sampler.end_segment()

    def _step(self, running: list[Sampler]) -> int | None:
        poller = select.poll()
        for sampler in running:
            if not sampler.segment:
                self._fit.check_inputs()
                sampler.begin_segment(self._threads_each, self._workspace.path)
            for pipe in sampler.segment.pipes if sampler.segment else ():
                poller.register(pipe, select.POLLIN)
        poller.poll(_TICK_S * 1000)
        # Before the pipes are read, so that all that CmdStan wrote until then is saved.
        answer = self._workspace.held_for()
        for sampler in running:
            if status := sampler.advance():
                return status
        if (rows := self._count_rows()) > self._rows:
            self._rows, self._idle_since = rows, time.monotonic()
        if answer:
            self._hold(answer)
        return None

    def _count_rows(self) -> int:
        return sum(chain.warmed + chain.draws for chain in self._fit.chains)

    def _hold(self, answer: Path) -> None:
        chains = [sampler.progress.resume_point() for sampler in self._samplers]
        fit = replace(self._fit, chains=chains, idle_s=time.monotonic() - self._idle_since)
        draft = answer.with_suffix(".draft")
        draft.write_bytes(fit.encode())
        draft.replace(answer)
        wait_until(lambda: self._workspace.held_for() != answer, float("inf"))


def main() -> None:
    # A scheduler that evicts a job sends this to every process. Outliving it, as CmdStan then
    # does too, lets the supervisor save the draws so far.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    workspace, words = Workspace(Path(sys.argv[1])), sys.argv[2:]
    try:
        fit = Fit.begin(words) if words else Fit.load(workspace.origin)
        sys.exit(Driver(fit, workspace).run())
    except (CkptorchError, OSError) as error:
        workspace.refusal.write_bytes(os.fsencode(str(error)))
        sys.exit(1)
