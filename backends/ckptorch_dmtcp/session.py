"""Drives DMTCP's launch, checkpoint and restart inside a job's container."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ckptorch.sdk import (
    EngineError,
    ImageReader,
    ImageWriter,
    Stage,
    describe_status,
    log_tail,
    wait_until,
)
from ckptorch.sdk.engine_tools import SEMAPHORES_LIBRARY, FifoDrain
from ckptorch_dmtcp.coordinator import Coordinator, tool
from ckptorch_dmtcp.feeder import feeding
from ckptorch_dmtcp.turnstile import Turnstile

_PLUGINS = [
    Path(__file__).with_name(f"lib{name}.so")
    for name in ("attributes", "compat", "turnstile", "zombies")
]
_STREAM = Path(__file__).with_name("libstream.so")

_LONGEST_SETTLING_S = 10.0
_COUNT_EVERY_S = 1.0
_KILLED = "one of the job's processes was killed during a checkpoint"
_SETTINGS = {
    "DMTCP_GZIP": "0",
    "DMTCP_QUIET": "2",
    # Otherwise DMTCP's own failures exit with 99, which would pass for the command's status.
    "DMTCP_ABORT_ON_FAILURE": "1",
}


class DmtcpSession:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._coordinator = Coordinator(stage)
        self._options = [
            *self._coordinator.address,
            "--join-coordinator",
            *("--ckptdir", str(stage.image)),
            *("--tmpdir", str(stage.workspace)),
        ]
        self._turnstile = Turnstile(stage)
        self._broken: str | None = None
        self._saving = 0
        """How many processes the latest checkpoint began with."""

    def start(self) -> None:
        stage = self._stage
        unset = [f"--unset={key}" for key in stage.env.keys() - self._coordinator.env.keys()]
        plugin = ["--with-plugin", ":".join(str(stage.provide(each)) for each in _PLUGINS)]
        stage.launch(
            prefix=["/usr/bin/env", *unset, tool(stage, "launch"), *self._options, *plugin],
            preload=[stage.provide(SEMAPHORES_LIBRARY), stage.provide(_STREAM)],
            env=_SETTINGS,
        )

    def restore(self, image: ImageReader, timeout: float) -> None:
        self._turnstile.close()
        with feeding(image, self._stage.image) as stubs:
            self._restart(stubs, image, timeout)
        self._turnstile.open()

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        end = time.monotonic() + timeout
        self._turnstile.close()
        try:
            self._request_checkpoint(min(timeout, _LONGEST_SETTLING_S))
            saved = self._drain_images(image, end)
            if missed := len(self._stage.container.processes()) - saved:
                raise EngineError(f"dmtcp left out {missed} of the job's processes")
            image.add_directory(self._stage.image)
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        frozen = list(self._stage.image.glob("*.dmtcp"))
        for fifo in frozen:
            fifo.unlink()
        # Until it has heard from every process, the coordinator turns a fork away, fatally.
        hangs = frozen and not wait_until(self._coordinator.running_processes, _LONGEST_SETTLING_S)
        # From one that was killed it never hears, and the others stay frozen for ever.
        if hangs and self._living_processes() < self._saving:
            self._broken = self._broken or _KILLED
        self._turnstile.open()

    def poll(self) -> int | None:
        self._coordinator.check()
        self._turnstile.sweep_now_and_then()
        status = self._stage.exit_status()
        if self._broken and (status is None or not 0 <= status <= 128):
            raise EngineError(self._broken)
        return status

    def _restart(self, stubs: list[Path], image: ImageReader, timeout: float) -> None:
        stage = self._stage
        log = stage.workspace / "restart.log"
        as_root = ["--no-strict-checking"] if os.geteuid() == 0 else []
        env = self._coordinator.env | _SETTINGS
        pid = stage.container.spawn(
            [tool(stage, "restart"), *self._options, *as_root, *stubs],
            env=env | {"PATH": f".:{env.get('PATH', os.defpath)}"},
            log=log,
            cwd=str(stage.image),
            # With random addresses, a program whose heap grows dies at its second to fifth
            # restart (4.2.0): the kernel's idea of the heap's end no longer matches its own.
            fixed_addresses=True,
        )

        def is_running() -> bool:
            image.check()
            if self._coordinator.running_processes() or stage.exit_status() is not None:
                return True
            status = stage.container.poll(pid)
            if status == 0 and not stage.is_running() and stage.exit_status() is None:
                raise EngineError(f"the restored processes vanished: {log_tail(log, 8)}")
            if status:
                raise EngineError(f"dmtcp_restart {describe_status(status)}: {log_tail(log, 8)}")
            return False

        if not wait_until(is_running, timeout, longest_nap=0.05):
            raise EngineError(f"dmtcp_restart hung for {timeout:.0f} s: {log_tail(log, 8)}")

    def _request_checkpoint(self, timeout: float) -> None:
        """Only once every process is known to DMTCP, which cannot call a checkpoint off."""

        def is_requested() -> bool:
            self._check_job()
            if not self._turnstile.is_clear():
                return False
            known = self._coordinator.running_processes()
            if known == self._living_processes() and self._coordinator.request_checkpoint():
                self._saving = known
                return True
            return False

        if not wait_until(is_requested, timeout):
            raise EngineError(
                "one of the job's processes is not under DMTCP. It is statically linked or "
                "setuid, or a Go program: use criu."
            )

    def _drain_images(self, image: ImageWriter, end: float) -> int:
        """See stream.c: each process writes into a FIFO, and renames it once all have written."""
        drain, seen, counted = FifoDrain(image), set[str](), time.monotonic()
        try:
            while not seen or not all((self._stage.image / name).exists() for name in seen):
                self._check_job()
                if time.monotonic() > end:
                    raise EngineError("dmtcp hung, as it does if a program uses SIGUSR2")
                if time.monotonic() - counted > _COUNT_EVERY_S:
                    counted = time.monotonic()
                    if self._living_processes() < len(seen):
                        raise EngineError(_KILLED)
                for fifo in self._stage.image.glob("*.dmtcp.temp"):
                    if fifo.stem not in seen:
                        seen.add(fifo.stem)
                        drain.watch(fifo, fifo.stem)
                drain.pump(0.002)
        except EngineError as error:
            self._broken = f"a checkpoint was its undoing: {error}"
            raise
        drain.finish()
        return len(seen)

    def _check_job(self) -> None:
        self._coordinator.check()
        if self._stage.exit_status() is not None or not self._stage.is_running():
            raise EngineError("the job ended during the checkpoint")

    def _living_processes(self) -> int:
        living = 0
        for process in self._stage.container.processes():
            with suppress(psutil.Error):
                living += process.status() != psutil.STATUS_ZOMBIE
        return living
