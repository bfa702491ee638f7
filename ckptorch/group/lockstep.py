"""`recovery: group` for ranks that save themselves.

Every rank exits when it saves. A checkpoint counts only if all have saved, and all are then
launched from it again. If one is lost, all go back to the last such checkpoint.
"""

from collections.abc import Callable

from msgspec.structs import replace

from ckptorch.group.member import Member
from ckptorch.group.workers import NOT_ALL_SAVED, Workers, save_error
from ckptorch.record import events as e
from ckptorch.record.worker_layout import DEATH_NOTICE_S
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.workload import Outcome, SaveResult, Stopped


class Lockstep(Workers):
    restart_s = 30.0

    def launch(self, checkpoint: int | None) -> None:
        self._origin = checkpoint
        self._loss: e.Setback | None = None
        parts = self.state.checkpoints[checkpoint].saved.members if checkpoint else {}
        # A rank that has no part in the checkpoint had completed by then.
        self._active = [member for member in self.ranks if not parts or member.name in parts]
        self._launched = [m for m in self.members if m not in self.ranks] + self._active
        self.launch_members({m: parts.get(m.name, 0) for m in self._launched}, checkpoint)

    def poll(self) -> Outcome | None:
        self.follow_members()
        if self._is_broken() or all(member.has_completed for member in self._active):
            return self._wind_up()
        return None

    def wants_save(self, *, is_due: bool, is_requested: bool) -> bool:
        return is_due or is_requested or bool(self._saved())

    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        def must_stop() -> bool:
            return stop() not in (None, "pause")  # A pause is refused if no rank can be saved.

        def is_over() -> bool:
            if must_stop() or self._saved():  # Once one rank has exited, the others cannot go on.
                for member in self._active:
                    member.tell("stop")
            elif save_error(self._active):
                return True
            is_cancelled = self.watcher.stop() == "cancel"
            return is_cancelled or self._is_broken() or not any(m.is_running for m in self._active)

        for member in () if must_stop() or self._saved() else self._active:
            member.tell("save")
        self.wait_until(is_over)
        saved, unfinished = self._saved(), [m for m in self._active if not m.has_completed]
        if unfinished and len(saved) == len(unfinished):
            self.end("cancel")  # The leader.
            number = self.commit(saved)
            return SaveResult(number, outcome=Stopped(stop(), number))
        if (error := save_error(self._active)) and not (must_stop() or saved or self._is_broken()):
            return SaveResult(None, error)
        outcome = self._wind_up()
        if unfinished and must_stop():
            outcome = Stopped(stop(), None, NOT_ALL_SAVED)
        return SaveResult(None, NOT_ALL_SAVED, outcome)

    def on_setback(self, setback: e.Setback) -> None:
        if setback.kind == "save":
            self.journal.record(setback)
        else:
            self._loss = self._loss or setback

    def _saved(self) -> dict[Member, int]:
        """The ranks that have saved and exited, each with its own checkpoint."""
        return {m: m.ended.stopped_at for m in self._active if m.ended and m.ended.stopped_at}

    def _is_broken(self) -> bool:
        gone = [m for m in self._launched if not m.is_running and not m.has_completed]
        return bool(self._loss) or any(not (m.ended and m.ended.stopped_at) for m in gone)

    def _wind_up(self) -> Outcome:
        """End all members, when there will be no new checkpoint. Returns the cause."""
        if all(member.has_completed for member in self._active):
            return self.finish()
        self.wait_until(lambda: self._loss or not self.first_failure(), DEATH_NOTICE_S)
        self.end("cancel")
        if cause := self.unfit or (None if self._loss else self.first_failure()):
            return cause
        if not self._loss:
            unsaved = [m for m in self._launched if not m.has_completed and m not in self._saved()]
            # Those that were cancelled only followed another.
            first = min(unsaved, key=lambda m: bool(m.ended and m.ended.phase == "cancelled"))
            self._loss = e.Setback("crash", first.why_ended(), worker=first.name)
        return replace(self._loss, number=self._origin)
