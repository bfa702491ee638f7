"""A job's processes under an engine, from one start or restore until they end."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import psutil

from ckptorch.base.paths import empty_directory
from ckptorch.base.processes import log_tail
from ckptorch.errors import EngineError, UnsavableError
from ckptorch.runtime.devices.driver import Inventory
from ckptorch.runtime.environment import Environment
from ckptorch.runtime.gpus import JobGpus, SavedGpus
from ckptorch.runtime.group_shell import GroupShell
from ckptorch.runtime.image import ImageSource, StoredImage
from ckptorch.runtime.save_watchdog import WatchedImage
from ckptorch.runtime.stage import JobStage
from ckptorch.sdk import open_resources, registry
from ckptorch.sdk.engine import (
    BackgroundSaving,
    Installation,
    Readiness,
    SelfSaving,
    Trait,
)


@dataclass(frozen=True)
class EngineSetup:
    """The engine that a job runs under, and the environment that both get."""

    name: str
    installation: Installation
    environment: Environment
    gpus: Inventory | None = None
    """This node's, if they are saved with the job."""


class Peers:
    """Is told of each step of a job that has to keep in step with others. Most jobs have none."""

    def before_launch(self, not_empty: Sequence[str]) -> None:
        """The job's files are rolled back, but for the directories that were `not_empty`."""

    def before_freeze(self) -> None:
        pass

    def after_freeze(self) -> None:
        """The job's files are yet to be captured."""

    def on_running(self) -> None:
        """After a start, a restore, a thaw or a freeze that failed."""


class JobProcesses:
    def __init__(
        self, engine: EngineSetup, stage: JobStage, group: GroupShell | None, gpus: SavedGpus | None
    ) -> None:
        self.engine = engine
        self.is_imaged = registry.images_processes(engine.name)
        self.frozen = False
        self.is_out_of_time: Callable[[], bool] = lambda: False
        """Whether the allocation is so near its end that a save that hangs must be given up."""
        self.hang: str | None = None
        """The error of a save that was given up for that reason."""
        self.traits: dict[Trait, str] = {}
        """All that the job has been seen to hold or use."""
        self.peers = Peers()
        self.group = group
        self.container = stage.container
        self._stage = stage
        variables = engine.environment.variables
        self.gpus = JobGpus(engine.gpus, gpus, stage, variables) if engine.gpus else None
        self._session = registry.engine(engine.name).session(stage)
        self._self_saving = self._session if isinstance(self._session, SelfSaving) else None
        self._background = self._session if isinstance(self._session, BackgroundSaving) else None
        self._began = time.monotonic()
        self._memory = 0
        self._has_warned = False

    def start(self) -> None:
        self._session.start()
        self.peers.on_running()
        self._began = time.monotonic()

    def restore(self, image: ImageSource, timeout: float, earlier_run_s: float) -> None:
        with self.gpus.restoring(image.size) if self.gpus else nullcontext():
            self._session.restore(image, timeout)
        self.peers.on_running()
        empty_directory(self._stage.image)
        self._began = time.monotonic() - earlier_run_s

    def freeze(self, image: StoredImage, timeout: float) -> None:
        if self.hang and self.is_out_of_time():
            raise EngineError(self.hang)
        self._refuse_obstacle()  # An engine would fail in its own words, or drop the thing.
        if self.gpus:
            self.gpus.suspend()
        watched, self.hang = WatchedImage(image, self.is_out_of_time), None
        try:
            self.peers.before_freeze()
            self._session.freeze(watched, timeout)
        except BaseException as error:
            self.hang = str(error) if watched.gave_up else None
            self._after_pause()
            raise
        self.frozen = True
        if self.gpus:
            self.gpus.check_released()
        if self.is_imaged and self._stage.exit_status() is not None:
            raise EngineError("the job had just ended")  # The image would lack its exit status.
        if self.group:
            self.group.check_all_alive()
        self._refuse_obstacle()  # It may have come between the first look and the freeze.
        self.peers.after_freeze()

    def finish(
        self, image: StoredImage, timeout: float, room: int | None, resume: Callable[[], None]
    ) -> None:
        """Store what `freeze` has left, and call `resume` as soon as the job may run."""
        if self._background:
            room = None if self.gpus else room  # A fork would lose what the driver has mapped.
            self._background.finish(WatchedImage(image, self.is_out_of_time), timeout, room, resume)
        else:
            resume()

    def free_memory(self) -> None:
        """Give up a `finish` that holds copies of the job. Any thread may."""
        if self._background:
            self._background.free_memory()

    def _refuse_obstacle(self) -> None:
        if obstacle := self.obstacle():
            raise UnsavableError(obstacle)

    def obstacle(self) -> str | None:
        """What the job holds right now that its engine cannot save, and what to do about it."""
        if not self.is_imaged:
            return None
        if self.gpus and (obstacle := self.gpus.obstacle()):
            return obstacle
        saved = self.gpus.device_files if self.gpus else None
        held = open_resources.traits_of((process.pid for process in self.all()), saved)
        kinds = self.container.system_v_objects()
        if "msg" in kinds:
            held["system v"] = "The job has a System V message queue"
        elif kinds.count("shm") > 1:
            held["system v"] = "The job has several System V shared-memory segments"
        self.traits |= held
        engine, spec = registry.engine(self.engine.name), self._stage.spec
        objection = engine.objection(spec, held) if held else None
        if objection and not (objection.fatal or self.frozen or self._has_warned):
            self._has_warned = True
            if objection != engine.objection(spec, {}):  # That was said at the start.
                self._stage.warn(objection.reason)
        return objection.reason if objection and objection.fatal else None

    def thaw(self) -> None:
        if self.frozen:
            self.frozen = False
            try:
                self._session.thaw()
            finally:
                self._after_pause()
        empty_directory(self._stage.image)

    def _after_pause(self) -> None:
        if self.gpus:
            self.gpus.resume()
        self.peers.on_running()

    def close(self) -> None:
        """Once the processes are gone."""
        if self.gpus:
            self.gpus.close()

    def poll(self) -> int | None:
        """The command's exit status, or minus its fatal signal, once it has ended.

        Raises `EngineError` if the job's processes have vanished without one.
        """
        running = self._self_saving or self._stage.is_running()
        status = self._session.poll()
        if self.gpus:
            self.gpus.check()
        if self.group:
            ended = status is not None
            if (status := self.group.exit_status(all_ended=ended)) is None and ended:
                raise EngineError("the shell that waits for its workers was killed")
        elif status is not None and self._stage.spec.workers:
            self._stage.raise_if_killed(status, self._stage.spec.workers.member)
        if status is None and not running and not self._stage.is_running():
            details = log_tail(self._stage.launch_log)
            raise EngineError(f"its processes vanished without an exit status. {details}".strip())
        return status

    def proceed(self) -> Readiness:
        """Starts a program again that exited in order to save, and says whether it can save."""
        return self._self_saving.proceed() if self._self_saving else "ready"

    @property
    def restart_s(self) -> float:
        return self._self_saving.restart_s if self._self_saving else 0.0

    @property
    def run_s(self) -> float:
        """How long the job has run, over all its allocations."""
        return time.monotonic() - self._began

    def all(self) -> list[psutil.Process]:
        return self.container.processes()

    def device_bytes(self) -> int:
        return self.gpus.memory_bytes() if self.gpus else 0

    def memory_bytes(self) -> int:
        """What a save has to store, and so with the memory on the job's GPUs."""
        total = self.device_bytes()
        for process in self.all():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        self._memory = total or self._memory  # A program that saves itself may have exited.
        return self._memory
