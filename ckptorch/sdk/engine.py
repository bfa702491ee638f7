"""What the core asks of an engine. Backends register under `ckptorch.engines`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from ckptorch.sandbox.container import Container
from ckptorch.spec.model import JobSpec

Trait = Literal["static", "go", "setuid", "pytorch", "gpu"]
Traits = Mapping[Trait, str]
"""What a look at the job found, each with the file or setting that shows it."""

STATE_VARIABLE = "CKPTORCH_STATE_DIR"
"""Tells a program that saves itself of `Stage.state_dir`."""

Readiness = Literal["unready", "ready", "saved"]
"""`unready` puts off every save that can wait. `saved` asks for a checkpoint at once."""


class Installation(Struct, frozen=True):
    """One copy of the program behind an engine."""

    path: str
    version: str


@dataclass(frozen=True)
class Objection:
    """Why an engine is a poor fit for a job, or if `fatal`, no fit at all."""

    reason: str
    fatal: bool


class ImageWriter(Protocol):
    """Takes an image, as named files. Its methods may be called from several threads at once."""

    def add_stream(self, name: str, descriptor: int) -> None:
        """Read a blocking pipe to its end, even if storing fails: the writer never sees EPIPE."""

    def add_directory(self, directory: Path) -> None:
        """Add the regular files below `directory`, named by their relative paths."""


class ImageReader(Protocol):
    """Gives back the files of an image. No byte comes out that has not been verified."""

    @property
    def names(self) -> Collection[str]: ...

    def stream(self, name: str) -> Iterator[bytes]: ...

    def send(self, name: str, descriptor: int) -> None:
        """Begin to write the file into a pipe. That is closed at its end, or at any damage."""

    def check(self) -> None:
        """Raise what has cut a `send` short. Call this while waiting: engines can hang on that."""


class Stage(Protocol):
    """What the core provides for one start or restore of a job."""

    @property
    def spec(self) -> JobSpec: ...

    @property
    def installation(self) -> Installation: ...

    @property
    def container(self) -> Container: ...

    @property
    def env(self) -> Mapping[str, str]:
        """The environment for the engine's own programs."""

    @property
    def workspace(self) -> Path:
        """The engine's own node-local directory: empty at first, and at the same path each time."""

    @property
    def image(self) -> Path:
        """Like `workspace`, but emptied after each save and restore."""

    @property
    def state_dir(self) -> Path:
        """In the job's directory, for the engine to create. Unless the engine images processes,
        all that is in it is saved and rolled back with the job's files, and outlives the job."""

    def warn(self, message: str) -> None:
        """Tell the user, in the job's log and status."""

    def provide(self, library: Path) -> Path:
        """A copy of `library` that is saved with the job, and so outlives an upgrade."""

    def launch(
        self,
        *,
        command: str | Sequence[str] | None = None,
        prefix: Sequence[str | Path] = (),
        preload: Sequence[Path] = (),
        env: Mapping[str, str] | None = None,
    ) -> int:
        """Start the job's command, or `command`, under the launcher; returns the launcher's pid.

        `prefix` is a program that executes the rest of its arguments.
        """

    def is_running(self) -> bool:
        """Whether the launcher is alive."""

    def exit_status(self) -> int | None:
        """That of the launched command, or minus its fatal signal, once it has ended."""


class Session(Protocol):
    """A job under an engine, from one start or restore until its container is closed.

    Each method raises `EngineError` if it fails or runs past its `timeout` in seconds.
    """

    def start(self) -> None: ...

    def restore(self, image: ImageReader, timeout: float) -> None:
        """Bring back the job. Its files are already rolled back."""

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        """Write the image and leave the job stopped. After a failure it runs on if it can."""

    def thaw(self) -> None:
        """Let a frozen job run on. Not called if the job is to end."""

    def poll(self) -> int | None:
        """As `Stage.exit_status`, but only for the job's real end. Called ten times a second."""


@runtime_checkable
class SelfSaving(Protocol):
    """A session whose program does the saving, and so has a say in when.

    Its processes may all be gone while the job goes on, so `poll` itself reports a lost job.
    """

    @property
    def restart_s(self) -> float:
        """What a checkpoint costs the job after `thaw`."""

    def proceed(self) -> Readiness:
        """Called after each `poll` if the job is to run on. Starts a program that a save ended."""


class Engine(Protocol):
    """Built with no arguments."""

    @property
    def priority(self) -> int | None:
        """`engine: auto` tries the highest first, and never an engine that has none."""

    @property
    def images_processes(self) -> bool:
        """Whether a checkpoint holds the processes themselves.

        Such an engine is self-tested and rehearsed, runs in namespaces where there are any, and
        restores only on a node with the same code and enough CPU features.
        """

    @property
    def is_exact(self) -> bool:
        """Whether a job can end with the very output of an uninterrupted run."""

    @property
    def advice(self) -> str:
        """How a user gets this engine to work."""

    def installations(self, env: Mapping[str, str]) -> list[Installation]:
        """The copies on this host, the preferred one first."""

    def can_restore(self, saved_by: str, version: str) -> bool: ...

    def objection(self, spec: JobSpec, traits: Traits) -> Objection | None: ...

    def session(self, stage: Stage) -> Session: ...


@runtime_checkable
class Installable(Protocol):
    """An engine that `ckptorch setup` can install for the user."""

    def install(self, report: Callable[[str], None]) -> None: ...
