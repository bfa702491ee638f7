"""Finds out what works here, by trying it."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from ckptorch.errors import CkptorchError
from ckptorch.runtime import environment
from ckptorch.runtime.selection import working_installation
from ckptorch.sdk import registry
from ckptorch.sdk.engine import Installable
from ckptorch.spec.model import JobSpec


class Diagnosis(Struct, frozen=True):
    kind: Literal["engine", "scheduler", "node"]
    name: str
    ok: bool | None
    """None for what is not here, or cannot be tried without a job."""
    message: str
    advice: str | None = None


def general_engines() -> list[str]:
    """Those that carry any program, and so can be tried on one of ours."""
    return [name for name, engine in registry.engines().items() if engine.images_processes]


def try_engines(spec: JobSpec) -> Iterator[Diagnosis]:
    env = environment.prepare(spec)
    for name in registry.engines():
        if name in general_engines():
            yield _try_engine(name, spec, env)
        else:
            message = f"needs no process image; for jobs that set `engine: {name}`"
            yield Diagnosis("engine", name, None, message)


def try_schedulers() -> Iterator[Diagnosis]:
    for name, scheduler in registry.schedulers().items():
        if reason := scheduler.unavailable():
            yield Diagnosis("scheduler", name, None, reason)
            continue
        try:
            for each in scheduler.diagnose():
                yield Diagnosis("scheduler", name, each.ok, each.message, each.advice)
        except CkptorchError as error:
            yield Diagnosis("scheduler", name, False, str(error))


def install_engines(spec: JobSpec, report: Callable[[str], None]) -> Iterator[Diagnosis]:
    """Those that can be installed and do not work yet."""
    env = environment.prepare(spec)
    for name in general_engines():
        engine, found = registry.engine(name), _try_engine(name, spec, env)
        if not found.ok and isinstance(engine, Installable):
            try:
                engine.install(report)
                found = _try_engine(name, spec, env)
            except CkptorchError as error:
                found = Diagnosis("engine", name, False, str(error))
        yield found


def _try_engine(name: str, spec: JobSpec, env: environment.Environment) -> Diagnosis:
    engine = registry.engine(name)
    if not engine.installations(env.variables):
        return Diagnosis("engine", name, None, "is not installed", engine.advice)
    try:
        found = working_installation(name, env, spec.checkpoint.scratch, fresh=True)
    except CkptorchError as error:
        cause = str(error).removesuffix(engine.advice).strip()
        return Diagnosis("engine", name, False, cause, engine.advice)
    message = f"{found.version} saved and restored a test program ({found.path})"
    return Diagnosis("engine", name, True, message)
