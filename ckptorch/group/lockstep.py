"""`recovery: group` for ranks that save themselves. A checkpoint counts only if all have saved."""

import time

from msgspec.structs import replace

from ckptorch.group.crew import Crew
from ckptorch.group.member import Member
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.supervisor import lifecycle
from ckptorch.supervisor.lifecycle import Restore
from ckptorch.supervisor.saving import record_setback


class Lockstep(Crew):
    """A round runs the ranks from one cut until they have all saved, or one of them is lost."""

    restart_s = 30.0

    def carry(self) -> e.Ended:
        trouble = "they are all gone"
        while True:
            attempt = lifecycle.next_attempt(self.state, self.spec, trouble)
            if isinstance(attempt, e.Ended):
                return attempt
            if stop := self.planner.stop():
                return self.after_stop(stop, None)
            self._loss: e.Setback | None = None
            origin = attempt.number if isinstance(attempt, Restore) else None
            if ended := self._conclude(self._run_round(origin), origin):
                return ended
            trouble = self._loss.reason if self._loss else trouble

    def on_setback(self, member: Member, setback: e.Setback) -> None:
        if setback.kind in ("save", "unfit"):
            self.journal.record(setback)
        else:
            self._loss = self._loss or setback

    def _run_round(self, origin: int | None) -> list[Member]:
        """Returns the ranks that took part, once they have all ended."""
        cut = self.state.checkpoints[origin].saved.members if origin else None
        ranks = [member for member in self.ranks if cut is None or member.name in cut]
        starting = [member for member in self.members if member not in self.ranks] + ranks
        self.launch({member: (cut or {}).get(member.name, 0) for member in starting}, origin)
        asked: dict[Member, int] = {}
        while any(member.is_running for member in ranks):
            if self._is_broken(starting) or self.lookout.stop() == "cancel":
                self._wait_for_the_cause()
                self.end("cancel", self.members)
            elif self.planner.stop() or any(m.ended and m.ended.stopped_at for m in ranks):
                self.tell("stop", ranks)
            elif asked and (error := _refusal(asked)):
                self.answer(self.requests(), None, error)
                self.planner.note_save()
                asked = {}
            elif not asked and (self.requests() or self.planner.is_save_due()):
                asked = {member: len(member.events) for member in ranks}
                self.tell("save", ranks)
            self.tick()
        return ranks

    def _is_broken(self, members: list[Member]) -> bool:
        gone = [m for m in members if not m.is_running and not m.has_completed]
        return bool(self._loss) or any(not (m.ended and m.ended.stopped_at) for m in gone)

    def _wait_for_the_cause(self) -> None:
        give_up = time.monotonic() + worker_layout.VERDICT_DELAY_S
        while self.failure(self.members) and not self._loss and time.monotonic() < give_up:
            self.tick()

    def _conclude(self, ranks: list[Member], origin: int | None) -> e.Ended | None:
        """None if there is to be another round."""
        unfinished = [member for member in ranks if not member.has_completed]
        if not unfinished:
            return self.finish()
        parts = {m: m.ended.stopped_at for m in unfinished if m.ended and m.ended.stopped_at}
        failure = self.failure(self.members)
        self.end("cancel", self.members)
        number = self.commit(parts) if len(parts) == len(unfinished) else None
        self.answer(self.requests(), number, "not every rank could save")
        if stop := self.planner.stop() if number else self.stop_behind_an_end():
            return self.after_stop(stop, number)
        if number:
            return None
        if ended := self.unfit() or (None if self._loss else failure):
            return ended
        self._loss = self._loss or _silent_loss([m for m in unfinished if m not in parts])
        record_setback(self.journal, self.spec, replace(self._loss, number=origin))
        return lifecycle.after_loss(self.state, self.spec, self._loss.reason)


def _refusal(asked: dict[Member, int]) -> str | None:
    """Why a rank that was asked to save could not, and runs on."""
    for member, seen in asked.items():
        for event in member.events[seen:]:
            if isinstance(event, e.Answered) and event.error:
                return f"worker {member.name}: {event.error}"
    return None


def _silent_loss(unsaved: list[Member]) -> e.Setback:
    """Those that were cancelled only followed another."""
    member = min(unsaved, key=lambda each: bool(each.ended and each.ended.phase == "cancelled"))
    reason = member.ended.reason or "it did not save" if member.ended else member.last_words()
    return e.Setback("crash", reason, worker=member.name)
