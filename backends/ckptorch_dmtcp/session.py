"""Drives DMTCP's launch, checkpoint and restart inside a job's container."""

import os
import time
from pathlib import Path

from ckptorch.engine import ImageWriter, Stage
from ckptorch.errors import EngineError
from ckptorch.processes import describe_status, log_tail, wait_until
from ckptorch.runtime.tools import FifoDrain
from ckptorch_dmtcp.coordinator import Coordinator, tool

_PLUGINS = [
    Path(__file__).with_name(f"lib{name}.so") for name in ("attributes", "compat", "zombies")
]
_STREAM = Path(__file__).with_name("libstream.so")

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
        self._broken: str | None = None

    def start(self) -> None:
        stage = self._stage
        unset = [f"--unset={key}" for key in stage.env.keys() - self._coordinator.env.keys()]
        plugin = ["--with-plugin", ":".join(str(stage.provide(each)) for each in _PLUGINS)]
        stage.launch(
            prefix=["/usr/bin/env", *unset, tool(stage, "launch"), *self._options, *plugin],
            preload=[stage.provide(_STREAM)],
            env=_SETTINGS,
        )

    def restore(self, timeout: float) -> None:
        stage = self._stage
        images = sorted(stage.image.glob("*.dmtcp"))
        log = stage.workspace / "restart.log"
        as_root = ["--no-strict-checking"] if os.geteuid() == 0 else []
        pid = stage.container.spawn(
            [tool(stage, "restart"), *self._options, *as_root, *images],
            env=self._coordinator.env | _SETTINGS,
            log=log,
            # With random addresses, a program whose heap grows dies at its second to fifth
            # restart (4.2.0): the kernel's idea of the heap's end no longer matches its own.
            fixed_addresses=True,
        )

        def is_running() -> bool:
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

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        end = time.monotonic() + timeout

        def check() -> None:
            self._coordinator.check()
            if self._stage.exit_status() is not None or not self._stage.is_running():
                raise EngineError("the job ended during the checkpoint")
            if time.monotonic() > end:
                raise EngineError(
                    f"dmtcp did not save within {timeout:.0f} s. A statically linked child, or a "
                    "program that uses SIGUSR2, has this effect."
                )

        while not self._coordinator.request_checkpoint():
            check()
            time.sleep(0.01)
        drain = FifoDrain(image)
        try:
            # See stream.c: each process writes into a FIFO, and renames it once all have written.
            seen: set[str] = set()
            while not seen or not all((self._stage.image / name).exists() for name in seen):
                check()
                for fifo in self._stage.image.glob("*.dmtcp.temp"):
                    if fifo.stem not in seen:
                        seen.add(fifo.stem)
                        drain.watch(fifo, fifo.stem)
                drain.pump(0.002)
        except EngineError as error:
            self._broken = f"{error} DMTCP cannot call a checkpoint off, so the job is stuck."
            raise
        drain.finish()
        try:
            if missed := len(self._stage.container.processes()) - len(seen):
                raise EngineError(
                    f"dmtcp left out {missed} of the job's processes. One may have been just "
                    "ending; otherwise it is statically linked, or has cleared LD_PRELOAD."
                )
            image.add_directory(self._stage.image)
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        for fifo in self._stage.image.glob("*.dmtcp"):
            fifo.unlink()

    def poll(self) -> int | None:
        self._coordinator.check()
        status = self._stage.exit_status()
        if status is None and self._broken:
            raise EngineError(self._broken)
        return status
