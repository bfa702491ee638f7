"""A job's processes on this node, from one start or restore until they end."""

import glob
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec.structs import replace

from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap, empty_directory, is_within
from ckptorch.base.processes import log_tail
from ckptorch.errors import EngineError, UnfitNodeError
from ckptorch.files.keeper import FileKeeper
from ckptorch.record.events import Saved
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.pulse import Activity
from ckptorch.record.worker_layout import is_one_image, raise_if_killed
from ckptorch.runtime import fitness
from ckptorch.runtime.environment import Environment
from ckptorch.runtime.group_shell import Group
from ckptorch.runtime.image import ImageSource, StoredImage
from ckptorch.runtime.manifest import Manifest
from ckptorch.runtime.scratch import Scratch, places, scratch_path
from ckptorch.runtime.stage import JobStage
from ckptorch.sandbox.container import Container, NamespaceError
from ckptorch.sdk import registry
from ckptorch.sdk.engine import Installation, Readiness, SelfSaving
from ckptorch.store import Store

_SHM = "/dev/shm"

# Engines can hang for ever. This is far beyond what any that works has needed.
_PATIENCE_S = 60.0
_SLOWEST_BYTES_PER_S = 5e6


@dataclass(frozen=True)
class Means:
    """What a job is run with."""

    engine: str
    installation: Installation
    environment: Environment


@dataclass(frozen=True)
class Transfer:
    """A save or a restore that is under way."""

    activity: Activity
    size: int
    moved_before: int


class Execution:
    """Made by `execute`. Call `start` or `restore` once, then `poll` and `save` at will."""

    def __init__(
        self,
        job: JobDirectory,
        means: Means,
        origin: Manifest | None,
        warn: Callable[[str], None],
        resources: ExitStack,
    ) -> None:
        self.means = means
        self.origin = origin
        self.frozen = False
        self.transfer: Transfer | None = None
        self._job = job
        self._engine = registry.engine(means.engine)
        self._needs = origin.needs if origin else None
        self._earlier_run_s = origin.saved.run_s if origin else 0.0
        self._running_since = time.monotonic()
        self._memory = 0

        self.scratch = resources.enter_context(Scratch(scratch_path(job), job.view().scratch))
        self.store = Store(job.checkpoints, staging=self.scratch.path)
        view, now, known = job.view(), job.location(), places(job)
        self._container = self._contain(known)
        resources.callback(self._container.close)

        private = list(map(str, self.scratch.inside.saved))
        if self._container.has_namespaces:
            private.append(_SHM)
            known[_SHM] = f"{self._container.root}{_SHM}"
        self._paths = PathMap(known)
        policy = job.spec.checkpoint
        shares_shm = any(is_within(path, _SHM) for path in (view.workdir, view.directory))
        self._state_globs: list[str] = []
        if self._engine.images_processes:
            shares_shm |= not self._container.has_namespaces
        else:
            # As a glob too, so that a rollback removes what a static program left there.
            private.append(f"{view.directory}/{job.state.name}")
            self._state_globs = [glob.escape(f"{now.directory}/{job.state.name}")]
            policy = replace(policy, files=(*policy.files, *self._state_globs))
        self._files = FileKeeper(
            directory=job.path,
            mailbox=self.scratch.mailbox,
            store=self.store,
            paths=self._paths,
            workdir=view.workdir,
            private=private,
            exempt=[str(self.scratch.inside.path), *([] if shares_shm else [_SHM])],
            policy=policy,
            warn=warn,
        )
        resources.callback(self._files.close)
        self._stage = JobStage(
            job, means.installation, means.environment, self.scratch, self._container, warn
        )
        self._group = Group(job, self.scratch, self._container) if is_one_image(job.spec) else None
        if self._group:
            self._stage.command = self._group.command()
        self._session = self._engine.session(self._stage)
        self._self_saving = self._session if isinstance(self._session, SelfSaving) else None

    @property
    def restart_s(self) -> float:
        return self._self_saving.restart_s if self._self_saving else 0.0

    def proceed(self) -> Readiness:
        return self._self_saving.proceed() if self._self_saving else "ready"

    @property
    def run_s(self) -> float:
        """How long the job has run, over all its allocations."""
        return self._earlier_run_s + time.monotonic() - self._running_since

    def processes(self) -> list[psutil.Process]:
        return self._container.processes()

    def memory_bytes(self) -> int:
        total = 0
        for process in self.processes():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        self._memory = total or self._memory  # A program that saves itself may have exited.
        return self._memory

    def start(self) -> Path | None:
        """Undo what an earlier start wrote, then start. Returns where that was kept, if any."""
        # State that is there before the very first start is the user's, and stays.
        aside = self._files.roll_back({}, self._state_globs if self._job.stdout.exists() else ())
        self._session.start()
        self._running_since = time.monotonic()
        return aside

    def restore(self, *, undisturbed: bool = False) -> Path | None:
        """Returns where the data that the rollback displaced was kept, if any."""
        assert self.origin
        origin = self.origin
        if origin.needs:
            fitness.check(origin.needs, self._paths)
        image = ImageSource(self.store, origin.image)
        with self._transferring("restoring", image.size):
            globs = [*origin.globs, *self._state_globs]
            aside = self._files.roll_back(origin.files, globs, undisturbed=undisturbed)
            try:
                self._session.restore(image, _time_limit(image.size))
            except EngineError:
                image.check()  # An image that was cut short is the cause behind the engine's.
                raise
        empty_directory(self.scratch.image)
        self._running_since = time.monotonic()
        return aside

    def poll(self) -> int | None:
        """The command's exit status, or minus its fatal signal, once it has ended.

        Raises `EngineError` if the job's processes have vanished without one.
        """
        self._files.check()
        running = self._self_saving or self._stage.is_running()
        status = self._session.poll()
        if self._group:
            ended = status is not None
            if (status := self._group.exit_status(all_ended=ended)) is None and ended:
                raise EngineError("the shell that waits for its workers was killed")
        elif status is not None and self._stage.spec.workers:
            raise_if_killed(status, self._stage.spec.workers.member)
        if status is None and not running and not self._stage.is_running():
            details = log_tail(self._stage.launch_log)
            raise EngineError(f"its processes vanished without an exit status. {details}".strip())
        return status

    def save(
        self,
        number: int,
        *,
        stay_frozen: Callable[[], bool] = lambda: False,
        before_commit: Callable[[], None] = lambda: None,
        timeout: float | None = None,
    ) -> Saved:
        """Commit a checkpoint. The job runs on once it is captured, unless it is to `stay_frozen`
        and the checkpoint succeeds."""
        asked = time.monotonic()
        processes, memory = self.processes(), self.memory_bytes()
        # Before the freeze as well: DMTCP unmaps shared files while it saves.
        open_files = OpenFiles()
        open_files.scan(process.pid for process in processes)
        with (
            self._transferring("saving", memory),
            self.store.writer() as writer,
            self._files.new_snapshot() as snapshot,
        ):
            image, paused, run_s = StoredImage(writer), time.monotonic(), self.run_s
            try:
                self._session.freeze(image, timeout or _time_limit(memory))
                self.frozen = True
                if self._engine.images_processes and self._stage.exit_status() is not None:
                    raise EngineError("the job had just ended")  # Restored, it would not say how.
                if self._group:
                    self._group.check_cut()
                blobs, clocks = image.blobs(), self._container.clocks()
                open_files.scan(process.pid for process in self.processes())
                self._files.capture(snapshot, writer, open_files)
                if not stay_frozen():
                    self.thaw()
                saved = Saved(number, run_s, len(processes), memory, time.monotonic() - paused)
                snapshot.confirm(self.store)
                if self._engine.images_processes:
                    code = (path for path in open_files.code if path not in snapshot.files)
                    self._needs = fitness.measure(code, self._paths, self._needs)
                manifest = Manifest(
                    saved=saved,
                    engine=self.means.engine,
                    engine_version=self.means.installation.version,
                    image=blobs,
                    files=snapshot.files,
                    globs=self._stage.spec.checkpoint.files,
                    namespaces=self._container.has_namespaces,
                    clocks=clocks,
                    needs=self._needs,
                )
                before_commit()
                stored = writer.commit(number, manifest.encode())
            except BaseException:
                with suppress(EngineError):
                    self.thaw()
                empty_directory(self.scratch.image)
                raise
        self._files.remember(snapshot.files)
        return replace(
            saved,
            durable_s=time.monotonic() - asked,
            logical_bytes=stored.logical_bytes,
            new_bytes=stored.new_bytes,
            new_files=tuple(
                str(Path(file).relative_to(self._job.checkpoints)) for file in stored.new_files
            ),
        )

    def thaw(self) -> None:
        if self.frozen:
            self.frozen = False
            self._session.thaw()
            empty_directory(self.scratch.image)

    @contextmanager
    def _transferring(self, activity: Activity, size: int) -> Iterator[None]:
        self.transfer = Transfer(activity, size, self.store.moved_bytes)
        try:
            yield
        finally:
            self.transfer = None

    def _contain(self, known: dict[str, str]) -> Container:
        moved = {seen: now for seen, now in known.items() if seen != now}
        if not self._engine.images_processes:
            return Container(namespaces=False)
        # The container's own /dev/shm would hide these.
        binds = {path: path for path in known if is_within(path, _SHM)} | moved
        clocks = self.origin.clocks if self.origin else None
        try:
            return Container(
                namespaces=True,
                binds=binds,
                clocks=clocks,
                own_network=is_one_image(self._job.spec),
            )
        except NamespaceError as error:
            for seen, now in moved.items():
                raise UnfitNodeError(
                    f"The job knows {now} as {seen}, and this node {error}. Move it back."
                ) from error
        return Container(namespaces=False)


@contextmanager
def execute(
    job: JobDirectory,
    means: Means,
    origin: Manifest | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> Iterator[Execution]:
    """Set the stage for a start, or for a restore of `origin`. Leaving kills the job."""
    with ExitStack() as resources:
        yield Execution(job, means, origin, warn, resources)


def _time_limit(size: int) -> float:
    return _PATIENCE_S + size / _SLOWEST_BYTES_PER_S
