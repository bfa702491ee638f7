"""One save or one restore: the engine's image and the job's files, into the store and back."""

import dataclasses
import glob
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap, is_within
from ckptorch.errors import CkptorchError, EngineError, UnfitNodeError
from ckptorch.files import change_log
from ckptorch.files.decision import Choice
from ckptorch.files.descendants import Descendants
from ckptorch.files.keeper import FileKeeper, Touched
from ckptorch.files.plan import Target
from ckptorch.network.interface import address_of
from ckptorch.record.events import Saved
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.messages import Activity, Pulse
from ckptorch.record.worker_layout import is_one_image, is_part, part_number
from ckptorch.runtime import cpu, fitness, private_network
from ckptorch.runtime.environment import scratch_root
from ckptorch.runtime.group_shell import GroupShell
from ckptorch.runtime.image import ImageSource, MemoryBlobs, StoredImage
from ckptorch.runtime.manifest import Manifest, read_manifest
from ckptorch.runtime.memory import JobMemory
from ckptorch.runtime.places import Places, find_places
from ckptorch.runtime.processes import EngineSetup, JobProcesses
from ckptorch.runtime.scratch import Scratch, scratch_path
from ckptorch.runtime.stage import SHM, JobStage, container_for
from ckptorch.sandbox.container import Container
from ckptorch.sdk import registry
from ckptorch.store import Store

# Engines can hang for ever. This is far beyond what any that works has needed.
_PATIENCE_S = 60.0
_SLOWEST_BYTES_PER_S = 5e6


@contextmanager
def set_up(
    job: JobDirectory,
    engine: EngineSetup,
    origin: Manifest | None = None,
    warn: Callable[[str], None] = lambda _: None,
    local_copy: Path | None = None,
) -> Iterator[tuple[JobProcesses, "Checkpointer"]]:
    """Prepare this node for a start, or for a restore of `origin`. Leaving kills the job."""
    places = (
        origin.places(job, engine) if origin else find_places(job, engine.environment.variables)
    )
    asked, used = job.spec.checkpoint.scratch, scratch_root(job.spec)
    if os.path.expandvars(asked) != used:
        warn(f"checkpoint.scratch is {asked}, but that variable is not set here. Using {used}.")
    with (
        Scratch(scratch_path(job), places.scratch) as scratch,
        ExitStack() as after_the_kill,
        ExitStack() as running,
    ):
        box, places = _container(job, places, engine, origin)
        running.callback(box.close)
        if is_part(job.spec):
            private_network.plug_in(box, address_of(part_number(job.spec)))
        stage = JobStage(job, engine.installation, engine.environment, scratch, box, warn)
        group = GroupShell(job, scratch, stage) if is_one_image(job.spec) else None
        if group:
            stage.command = group.command()
        processes = JobProcesses(engine, stage, group, origin.gpus if origin else None)
        after_the_kill.callback(processes.close)
        store = Store(job.checkpoints, staging=scratch.path, local_copy=local_copy)
        checkpointer = Checkpointer(job, processes, scratch, store, places, origin, warn)
        after_the_kill.callback(checkpointer.close)
        yield processes, checkpointer


def _container(
    job: JobDirectory, places: Places, engine: EngineSetup, origin: Manifest | None
) -> tuple[Container, Places]:
    if not registry.images_processes(engine.name):
        return Container(namespaces=False), places
    clocks, own_ipc = (origin.clocks, origin.own_ipc) if origin else (None, True)
    rest = engine.installation, engine.environment, clocks, own_ipc
    try:
        return container_for(job, places, *rest), places
    except UnfitNodeError:
        if not (origin and places.per_job):
            raise
    places = places.with_per_job_in_place(origin.files)  # Most jobs never use those.
    return container_for(job, places, *rest), places


class Checkpointer:
    """Keeps a job's processes and files in step. Call `start` or `restore` once, then `save`."""

    def __init__(
        self,
        job: JobDirectory,
        processes: JobProcesses,
        scratch: Scratch,
        store: Store,
        places: Places,
        origin: Manifest | None,
        warn: Callable[[str], None],
    ) -> None:
        resources = job.spec.node_resources if is_one_image(job.spec) else job.spec.resources
        self.store, container = store, processes.container
        shm = Path(f"{container.root}{SHM}") if container.has_namespaces else None
        self.memory = JobMemory(resources.memory_bytes, processes, shm)
        self._job = job
        self._processes = processes
        self._container = container
        self._scratch = scratch
        self._warn = warn
        self._origin = origin
        self._places = places
        self._needs = origin.needs if origin else None
        self._restored: set[bytes] = set()
        """The executions that began on an earlier node."""
        self._transfer: tuple[Activity, int, int] | None = None
        self._memory_blobs: MemoryBlobs = {}
        self._is_as_saved = False
        """The job has been frozen ever since its files were captured."""

        view, known, policy = job.view(), places.all, job.spec.checkpoint
        private = list(map(str, scratch.inside.saved))
        if shm:
            private.append(SHM)
            known[SHM] = str(shm)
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
            pids=Descendants(int(container.root.parent.name), processes.all).pids,
            has_neighbours=not job.spec.clonable,  # Clones know different files by one name.
        )

    def start(
        self, choice: Choice | None = None, report: Callable[[Touched], None] = lambda _: None
    ) -> None:
        """Undo what an earlier start wrote, `report` that, and start."""
        # State that is there before the very first start is the user's, and stays.
        target = Target(globs=self._state_globs if self._job.stdout.exists() else ())
        report(touched := self._files.roll_back(target, self._files.plan(target, choice)))
        self._processes.peers.before_launch(touched.not_empty)
        self._processes.start()
        self._files.watch()

    def restore(
        self,
        choice: Choice | None = None,
        report: Callable[[Touched], None] = lambda _: None,
        *,
        undisturbed: bool = False,
        sandbox: bool = False,
        before_changes: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises `ConflictError` if the user has to make a `choice` first.

        `undisturbed` says that the job has not run since the checkpoint. In a `sandbox`, everything
        is rolled back, whoever changed it.
        """
        origin, job = self._origin, self._job
        assert origin
        # A scheduler without a shared file system brings only the checkpoint to the node.
        has_files = job.stdout.exists() or (job.path / change_log.NAME).exists()
        target = origin.target(
            is_imaged=self._processes.is_imaged, undisturbed=undisturbed and has_files
        )
        globs = [*origin.globs, *self._state_globs]
        target = dataclasses.replace(target, globs=globs, wiped=self._places.per_job.keys())
        if origin.needs:
            self._meet(origin.needs)
            if jump := fitness.clock_jump(origin.clocks, origin.saved.at, self._container):
                self._warn(jump)
        image = ImageSource(self.store, origin.image)
        with self._transferring("restoring", image.size):
            steps = self._files.plan(target, choice, sandbox=sandbox)
            before_changes()
            report(touched := self._files.roll_back(target, steps))
            self._processes.peers.before_launch(touched.not_empty)
            try:
                self._processes.restore(image, _time_limit(image.size), origin.saved.run_s)
            except EngineError:
                image.check()  # If the image was cut short, that is why the engine failed.
                raise
        self._restored = set(cpu.executions(self._processes.all()))
        self._files.watch()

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
        running, size = job.all(), job.memory_bytes()
        # Before the freeze as well: DMTCP unmaps shared files while it saves.
        open_files = OpenFiles()
        open_files.scan(process.pid for process in running)
        with (
            self._transferring("saving", size),
            self.store.writer(self.memory.room_for_buffers()) as writer,
            self._files.new_snapshot() as snapshot,
        ):
            image, room = StoredImage(writer, self._memory_blobs), self.memory.room_for_copies()
            timeout = timeout or _time_limit(size)
            paused = resumed = time.monotonic()
            run_s = job.run_s

            try:
                job.freeze(image, timeout)
                image.check()
                clocks, frozen = self._container.clocks(), job.all()
                open_files.scan(process.pid for process in frozen)
                executions = cpu.executions(frozen)
                self._files.capture(snapshot, writer, open_files)
                self._is_as_saved, self._memory_blobs = True, image.memory

                def resume() -> None:
                    nonlocal resumed
                    if not stay_frozen():
                        self.thaw()
                    resumed = time.monotonic()
                    # At once, since these files may change while the job's memory is read.
                    snapshot.confirm(self.store)
                    if job.is_imaged:
                        ignored, box = self._job.spec.checkpoint.ignore, self._container
                        started = [executions[key] for key in executions.keys() - self._restored]
                        self._needs = fitness.measure(
                            open_files, snapshot.files, ignored, box, writer, self._needs, started
                        )

                room = None if stay_frozen() else room
                with self.memory.guarding_copies(allowed=room is not None):
                    job.finish(image, timeout, room, resume)
                saved = Saved(number, run_s, len(running), size, resumed - paused)
                manifest = Manifest(
                    saved=saved,
                    engine=job.engine.name,
                    engine_version=job.engine.installation.version,
                    image=image.blobs,
                    files=snapshot.files,
                    globs=self._job.spec.checkpoint.files,
                    namespaces=self._container.has_namespaces,
                    clocks=clocks,
                    needs=self._needs,
                    files_at=snapshot.at,
                    inputs=snapshot.inputs,
                    host=socket.gethostname(),
                    writes_unannounced=self._files.writes_unannounced,
                    scratch_variables=self._places.variables,
                    own_ipc=self._container.has_own_ipc,
                    gpus=job.gpus.saved if job.gpus else None,
                )
                before_commit()
                stored = writer.commit(number, manifest.encode())
            except BaseException:
                with suppress(EngineError):
                    self.thaw()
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

    def drop_first_contents(self, numbers: Iterable[int]) -> None:
        """Free what none of these checkpoints needs. Only once the job can never start anew."""
        with suppress(OSError, CkptorchError):  # It is tried again after the next save.
            self._files.drop_contents(read_manifest(self.store, n).target() for n in numbers)

    def explain_illegal_instruction(self) -> str | None:
        """Why this node may be at fault, if the job has died of one."""
        return cpu.explain_illegal_instruction(self._needs.cpu_history if self._needs else None)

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
        """Once the job's processes are gone."""
        self._files.close(has_run=not (self._is_as_saved and self._processes.frozen))

    def thaw(self) -> None:
        self._is_as_saved = False
        self._processes.thaw()
        self._files.watch()

    def _meet(self, needs: fitness.Needs) -> None:
        fitness.check_cpu(needs)
        workdir = self._job.view().workdir
        if old := fitness.provide_code(needs, self._container, self.store, self._scratch, workdir):
            self._warn(
                f"{old[0]}{f' and {len(old) - 1} more' * (len(old) > 1)} changed since the "
                "checkpoint. The job goes on with the old version of what it had loaded, but what "
                "it loads from now on is new."
            )

    @contextmanager
    def _transferring(self, activity: Activity, size: int) -> Iterator[None]:
        self._transfer = activity, size, self.store.moved_bytes
        try:
            yield
        finally:
            self._transfer = None


def _time_limit(size: int) -> float:
    return _PATIENCE_S + size / _SLOWEST_BYTES_PER_S
