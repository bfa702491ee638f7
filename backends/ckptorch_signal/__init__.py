"""The `signal` engine, for programs that save their own state. It takes no process image."""

from collections.abc import Mapping

from ckptorch.sdk import Installation, JobSpec, Objection, Session, Stage, Traits
from ckptorch_signal.sessions import PeriodicSession, SignalSession

_VERSION = "1"


class SignalEngine:
    priority = None  # Never chosen by `auto`: only the user knows that a program saves itself.
    images_processes = False
    is_exact = True
    advice = "It is part of ckptorch."

    def installations(self, env: Mapping[str, str]) -> list[Installation]:
        return [Installation("built in", _VERSION)]

    def can_restore(self, saved_by: str, version: str) -> bool:
        return int(saved_by) <= int(version)

    def objection(self, spec: JobSpec, traits: Traits) -> Objection | None:
        return None

    def session(self, stage: Stage) -> Session:
        return PeriodicSession(stage) if stage.spec.signal.send == "none" else SignalSession(stage)
