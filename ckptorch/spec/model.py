"""A job as frozen, typed values: durations in seconds, sizes in bytes, paths absolute.

These values are stored in a job's directory, so a field is never renamed or removed, and a new
one has a default.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct


class Resources(Struct, frozen=True):
    cpus: int | None = None
    memory_bytes: int | None = None
    gpus: int = 0


class CheckpointPolicy(Struct, frozen=True):
    every_s: float | Literal["auto", "never"] = "auto"
    margin_s: float | Literal["auto"] = "auto"
    keep: int = 3
    rehearse: Literal["auto", "always", "never"] = "auto"
    files: tuple[str, ...] = ()
    """Globs, relative to `workdir`: more files to save and roll back."""
    ignore: tuple[str, ...] = ()
    """Globs, relative to `workdir`: files never to save or roll back."""
    dir: str | None = None
    scratch: str = "/tmp"
    """A node-local directory that has the same path on every node."""
    after_completion: Literal["keep", "delete"] = "keep"


class Limits(Struct, frozen=True):
    allocations: int = 1000
    retries: int = 3
    total_time_s: float | None = None


class SignalOptions(Struct, frozen=True):
    """For programs that save themselves. Groups and sweeps read these too, not only an engine."""

    send: str = "USR1"
    """A signal's name without SIG, or `none`."""
    resume: str | tuple[str, ...] | None = None
    saved_status: int = 75


class Hooks(Struct, frozen=True):
    """Shell lines to run on each kind of event."""

    checkpoint: str | None = None
    requeue: str | None = None
    completed: str | None = None
    failed: str | None = None


class Array(Struct, frozen=True):
    tasks: tuple[int, ...]
    parallel: int | None = None
    whole: tuple[int, int, int] | None = None
    """Set only in a single task: the size of its array, and the first and last number there."""


class Workers(Struct, frozen=True):
    count: int = 1
    recovery: Literal["worker", "group"] = "worker"
    leader: str | tuple[str, ...] | None = None
    nodes: int = 1
    member: str | None = None
    """Set only in the job that runs a single worker or part: its rank, or its name."""
    spare: int = 0
    first_nodes: int | None = None
    """What `nodes` was when the job was submitted, if that has been changed since."""

    @property
    def parts(self) -> int:
        """The workers that begin on one node are a part, and always stay together."""
        return self.first_nodes or self.nodes

    @property
    def per_node(self) -> int:
        return math.ceil(self.count / self.parts) * math.ceil(self.parts / self.nodes)


class Dimension(Struct, frozen=True):
    kind: Literal["uniform", "loguniform", "int", "choice", "grid"]
    values: tuple[str, ...]
    """The two bounds or the alternatives, as the user typed them."""


class Metric(Struct, frozen=True):
    name: str
    goal: Literal["min", "max"] = "min"
    step: str | None = None
    file: str | None = None
    pattern: str | None = None


class Policy(Struct, frozen=True):
    name: Literal["none", "median", "asha", "pbt"] = "none"
    max_steps: int | None = None
    grace_steps: int = 1
    min_steps: int = 1
    eta: int = 3
    interval: int = 1
    mutable: tuple[str, ...] = ()


class Sweep(Struct, frozen=True):
    job: "JobSpec"
    """The job of each trial, before its parameters are put in."""
    space: dict[str, Dimension]
    metric: Metric
    trials: int
    policy: Policy = Policy()
    sampler: Literal["random", "grid", "tpe"] = "random"
    parallel: int = 4
    seed: int = 0


class ContainerImage(Struct, frozen=True):
    image: str
    options: tuple[str, ...] = ()
    """For `apptainer exec`."""


def script_in(command: str | Sequence[str]) -> str | None:
    """In place of a program's name, a list may begin with the whole text of a batch script."""
    first = "" if isinstance(command, str) or not command else command[0]
    return first if first.startswith("#!") and "\n" in first else None


class JobSpec(Struct, frozen=True):
    name: str
    command: str | tuple[str, ...]
    """A string runs in a shell; a tuple runs as is. See also `script`."""
    workdir: str
    env: dict[str, str] = {}
    setup: str | None = None
    engine: str = "auto"
    scheduler: str = "auto"
    walltime_s: float | None = None
    """The length of one allocation. None leaves it to the scheduler."""
    resources: Resources = Resources()
    checkpoint: CheckpointPolicy = CheckpointPolicy()
    limits: Limits = Limits()
    signal: SignalOptions = SignalOptions()
    hooks: Hooks = Hooks()
    array: Array | None = None
    workers: Workers | None = None
    sweep: Sweep | None = None
    """If set, the job runs no command, but steers trials."""
    clonable: bool = False
    """Whether a sweep may restore copies of the job's checkpoints while the job itself runs."""
    options: dict[str, dict[str, Any]] = {}
    """Each backend's own keys, under its name. `Options.of` gives the values their types."""
    container: ContainerImage | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "JobSpec":
        """In job files and in job.json, each backend's section stands beside the core's keys."""
        own = {name: fields[name] for name in cls.__struct_fields__ if name in fields}
        own["options"] = {name: fields[name] for name in fields.keys() - own.keys()}
        if sweep := own.get("sweep"):
            own["sweep"] = sweep | {"job": cls.from_fields(sweep["job"])}
        return msgspec.convert(own, cls)

    def to_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if self.sweep:
            fields["sweep"]["job"] = self.sweep.job.to_fields()
        fields.update(fields.pop("options"))
        return fields

    if not TYPE_CHECKING:

        def __getattr__(self, backend):
            """Released backends may read another's keys like this: `spec.slurm.partition`."""
            if backend not in self.options:
                raise AttributeError(backend)
            return SimpleNamespace(**self.options[backend])

    @property
    def script(self) -> str | None:
        """The text of the batch script, if the command is one."""
        return script_in(self.command)

    @property
    def node_resources(self) -> Resources:
        """What one node needs for all of its workers. `resources` are those of one worker."""
        if not self.workers:
            return self.resources
        each, count = self.resources, self.workers.per_node
        memory_bytes = each.memory_bytes and each.memory_bytes * count
        return Resources((each.cpus or 1) * count, memory_bytes, each.gpus * count)
