"""The process that runs CmdStan for the job:  driver WORKSPACE [COMMAND...]

It runs under the launcher, so the files that it writes are saved and rolled back with the job.
"""

import os
import secrets
import select
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ckptorch.sdk import CkptorchError, InputError, wait_until
from ckptorch.sdk.engine_tools import Fingerprint, decode_record, encode_record
from ckptorch_stan import arguments
from ckptorch_stan.chain import Chain
from ckptorch_stan.sampler import Sampler

FORMAT = 1
_TICK_S = 0.02


class Fit(Struct):
    """What a checkpoint holds besides the output files."""

    command: arguments.Command
    inputs: dict[str, Fingerprint]
    chains: list[Chain]
    idle_s: float = 0.0
    """How long the job has run, over all its allocations, since it last wrote a row."""

    @classmethod
    def begin(cls, words: Sequence[str]) -> "Fit":
        command = arguments.parse(words)
        if command.integer("seed") < 0:
            command.given["seed"] = str(secrets.randbelow(2**32))
        model = shutil.which(command.program[-1]) or command.program[-1]
        metrics = (command.input_path("metric_file", each) for each in command.chain_ids)
        # CmdStan itself says which of them is missing.
        paths = filter(os.path.isfile, (model, command["data_file"], *metrics))
        inputs = {path: Fingerprint.of(path) for path in paths}
        return cls(command, inputs, [Chain(each) for each in command.chain_ids])

    @classmethod
    def load(cls, path: Path) -> "Fit":
        return decode_record(path.read_bytes(), cls, FORMAT, "The stan engine's state")

    def encode(self) -> bytes:
        return encode_record(self, FORMAT)

    def check_inputs(self) -> None:
        """Refuse to go on if the model or its data has changed: each segment reads them again."""
        for path, saved in self.inputs.items():
            now = Fingerprint.of(path, saved) if os.path.isfile(path) else None
            if not now or now.digest != saved.digest:
                raise InputError(
                    f"{path} is missing or has changed since the fit began, and draws of two "
                    "posteriors must not be mixed. Put the old version back and resume the job, "
                    "or remove the job and start it again."
                )
            self.inputs[path] = now


class Workspace:
    """The files through which the session and the driver talk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.restored_fit = path / "restored.json"
        self.error = path / "error"
        self._pause = path / "pause"

    def request_pause(self) -> Path:
        """Ask the driver to write the fit to the returned path, and then to wait."""
        reply = self.path / f"fit-{os.urandom(8).hex()}.json"
        self._pause.symlink_to(reply)
        return reply

    def end_pause(self) -> None:
        if reply := self.pause_request():
            self._pause.unlink()
            reply.unlink(missing_ok=True)

    def pause_request(self) -> Path | None:
        try:
            return self._pause.readlink()
        except FileNotFoundError:
            return None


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
        # Look before reading the pipes, so that all that CmdStan wrote before a request is saved.
        reply = self._workspace.pause_request()
        for sampler in running:
            if status := sampler.advance():
                return status
        if (rows := self._count_rows()) > self._rows:
            self._rows, self._idle_since = rows, time.monotonic()
        if reply:
            self._save_and_wait(reply)
        return None

    def _count_rows(self) -> int:
        return sum(chain.warmed + chain.draws for chain in self._fit.chains)

    def _save_and_wait(self, reply: Path) -> None:
        chains = [sampler.progress.resume_point() for sampler in self._samplers]
        fit = replace(self._fit, chains=chains, idle_s=time.monotonic() - self._idle_since)
        draft = reply.with_suffix(".draft")
        draft.write_bytes(fit.encode())
        draft.replace(reply)
        wait_until(lambda: self._workspace.pause_request() != reply, float("inf"))


def main() -> None:
    # A scheduler that evicts a job sends this to every process. The driver and CmdStan ignore it,
    # so that the supervisor can save the draws so far.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    workspace, words = Workspace(Path(sys.argv[1])), sys.argv[2:]
    try:
        fit = Fit.begin(words) if words else Fit.load(workspace.restored_fit)
        sys.exit(Driver(fit, workspace).run())
    except (CkptorchError, OSError) as error:
        workspace.error.write_bytes(os.fsencode(str(error)))
        sys.exit(1)
