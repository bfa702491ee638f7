"""One save or one restore: the engine's image and the job's files, into the store and back."""

import glob
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ckptorch.base import durable
from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap, is_within
from ckptorch.errors import EngineError
from ckptorch.files.keeper import FileKeeper
from ckptorch.files.snapshot import Entry
from ckptorch.record.events import Saved
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.messages import Activity, Pulse
from ckptorch.record.worker_layout import is_one_image
from ckptorch.runtime import fitness
from ckptorch.runtime.group_shell import GroupShell
from ckptorch.runtime.image import ImageSource, StoredImage
from ckptorch.runtime.processes import EngineSetup, JobProcesses
from ckptorch.runtime.scratch import Scratch, places, scratch_path
from ckptorch.runtime.stage import SHM, JobStage, container_for
from ckptorch.sandbox.container import Container
from ckptorch.sdk import registry
from ckptorch.store import Blob, Store

FORMAT = 1

# Engines can hang for ever. This is far beyond what any that works has needed.
_PATIENCE_S = 60.0
_SLOWEST_BYTES_PER_S = 5e6


class Manifest(Struct, frozen=True):
    """All that a checkpoint consists of. The store keeps it as the checkpoint's document."""

    saved: Saved
    """Stands in for the journal's line if that is lost."""
    engine: str
    engine_version: str
    image: dict[str, Blob]
    files: dict[str, Entry | None]
    globs: tuple[str, ...]
    namespaces: bool
    clocks: dict[int, int]
    needs: fitness.Needs | None

    def encode(self) -> bytes:
        return durable.encode(self, FORMAT)


def read_manifest(store: Store, number: int) -> Manifest:
    return durable.decode(store.document(number), Manifest, FORMAT, f"Checkpoint {number}")


@contextmanager
def set_up(
    job: JobDirectory,
    engine: EngineSetup,
    origin: Manifest | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> Iterator[tuple[JobProcesses, "Checkpointer"]]:
    """Prepare this node for a start, or for a restore of `origin`. Leaving kills the job."""
    is_imaged, clocks = registry.images_processes(engine.name), origin.clocks if origin else None
    with (
        Scratch(scratch_path(job), job.view().scratch) as scratch,
        closing(container_for(job, clocks) if is_imaged else Container(namespaces=False)) as box,
    ):
        stage = JobStage(job, engine.installation, engine.environment, scratch, box, warn)
        group = GroupShell(job, scratch, box) if is_one_image(job.spec) else None
        if group:
            stage.command = group.command()
        processes = JobProcesses(engine, stage, group)
        with closing(Checkpointer(job, processes, scratch, box, origin, warn)) as checkpointer:
            yield processes, checkpointer


class Checkpointer:
    """Keeps a job's processes and files in step. Call `start` or `restore` once, then `save`."""

    def __init__(
        self,
        job: JobDirectory,
        processes: JobProcesses,
        scratch: Scratch,
        container: Container,
        origin: Manifest | None,
        warn: Callable[[str], None],
    ) -> None:
        self.store = Store(job.checkpoints, staging=scratch.path)
        self._job = job
        self._processes = processes
        self._container = container
        self._origin = origin
        self._needs = origin.needs if origin else None
        self._transfer: tuple[Activity, int, int] | None = None

        view, known, policy = job.view(), places(job), job.spec.checkpoint
        private = list(map(str, scratch.inside.saved))
        if container.has_namespaces:
            private.append(SHM)
            known[SHM] = f"{container.root}{SHM}"
        self._paths = PathMap(known)
        shares_shm = any(is_within(path, SHM) for path in (view.workdir, view.directory))
        self._state_globs: list[str] = []
        if processes.is_imaged:
            shares_shm |= not container.has_namespaces
        else:
            # As a glob too, so that a rollback removes what a static program left there.
            private.append(f"{view.directory}/{job.state.name}")
            self._state_globs = [glob.escape(f"{job.location().directory}/{job.state.name}")]
            policy = replace(policy, files=(*policy.files, *self._state_globs))
        self._files = FileKeeper(
            directory=job.path,
            mailbox=scratch.mailbox,
            store=self.store,
            paths=self._paths,
            workdir=view.workdir,
            private=private,
            exempt=[str(scratch.inside.path), *([] if shares_shm else [SHM])],
            policy=policy,
            warn=warn,
        )

    def start(self) -> Path | None:
        """Undo what an earlier start wrote, then start. Returns where that was kept, if any."""
        # State that is there before the very first start is the user's, and stays.
        aside = self._files.roll_back({}, self._state_globs if self._job.stdout.exists() else ())
        self._processes.start()
        return aside

    def restore(self, *, undisturbed: bool = False) -> Path | None:
        """Returns where the data that the rollback displaced was kept, if any."""
        origin = self._origin
        assert origin
        if origin.needs:
            fitness.check(origin.needs, self._paths)
        image = ImageSource(self.store, origin.image)
        with self._transferring("restoring", image.size):
            globs = [*origin.globs, *self._state_globs]
            aside = self._files.roll_back(origin.files, globs, undisturbed=undisturbed)
            try:
                self._processes.restore(image, _time_limit(image.size), origin.saved.run_s)
            except EngineError:
                image.check()  # If the image was cut short, that is why the engine failed.
                raise
        return aside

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
        job, asked = self._processes, time.monotonic()
        running, memory = job.all(), job.memory_bytes()
        # Before the freeze as well: DMTCP unmaps shared files while it saves.
        open_files = OpenFiles()
        open_files.scan(process.pid for process in running)
        with (
            self._transferring("saving", memory),
            self.store.writer() as writer,
            self._files.new_snapshot() as snapshot,
        ):
            image, paused, run_s = StoredImage(writer), time.monotonic(), job.run_s
            try:
                job.freeze(image, timeout or _time_limit(memory))
                blobs, clocks = image.blobs(), self._container.clocks()
                open_files.scan(process.pid for process in job.all())
                self._files.capture(snapshot, writer, open_files)
                if not stay_frozen():
                    job.thaw()
                saved = Saved(number, run_s, len(running), memory, time.monotonic() - paused)
                snapshot.confirm(self.store)
                if job.is_imaged:
                    code = (path for path in open_files.code if path not in snapshot.files)
                    self._needs = fitness.measure(code, self._paths, self._needs)
                manifest = Manifest(
                    saved=saved,
                    engine=job.engine.name,
                    engine_version=job.engine.installation.version,
                    image=blobs,
                    files=snapshot.files,
                    globs=self._job.spec.checkpoint.files,
                    namespaces=self._container.has_namespaces,
                    clocks=clocks,
                    needs=self._needs,
                )
                before_commit()
                stored = writer.commit(number, manifest.encode())
            except BaseException:
                with suppress(EngineError):
                    job.thaw()
                raise
        self._files.remember(snapshot.files)
        new_files = (Path(file).relative_to(self._job.checkpoints) for file in stored.new_files)
        return replace(
            saved,
            durable_s=time.monotonic() - asked,
            logical_bytes=stored.logical_bytes,
            new_bytes=stored.new_bytes,
            new_files=tuple(map(str, new_files)),
        )

    def check_files(self) -> None:
        """Raise what keeps the job's changes to files from being tracked."""
        self._files.check()

    def progress(self) -> Pulse | None:
        """Of the save or restore that is under way, if one is. Any thread may ask."""
        if not (transfer := self._transfer):
            return None
        activity, size, moved_before = transfer
        return Pulse(activity, None, None, self.store.moved_bytes - moved_before, size)

    def close(self) -> None:
        self._files.close()

    @contextmanager
    def _transferring(self, activity: Activity, size: int) -> Iterator[None]:
        self._transfer = activity, size, self.store.moved_bytes
        try:
            yield
        finally:
            self._transfer = None


def _time_limit(size: int) -> float:
    return _PATIENCE_S + size / _SLOWEST_BYTES_PER_S
