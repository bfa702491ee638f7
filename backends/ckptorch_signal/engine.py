"""Needs nothing installed, and suits any program that does its own saving."""

from collections.abc import Mapping

from ckptorch.sdk import Installation, JobSpec, Objection, Session, Stage, Traits
from ckptorch_signal.periodic import PeriodicSession
from ckptorch_signal.session import SignalSession

_VERSION = "1"


class SignalEngine:
    priority = None  # Only its user knows that a program can save itself.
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
