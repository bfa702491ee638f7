"""`recovery: worker`. Each member saves and recovers by itself, and all stop for the deadline."""

from collections import Counter
from collections.abc import Callable

from ckptorch.errors import InputError
from ckptorch.group.member import Member
from ckptorch.group.workers import NOT_ALL_SAVED, Workers, save_error
from ckptorch.record import events as e
from ckptorch.supervisor import retry
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.workload import Outcome, SaveResult, Stopped


class Independent(Workers):
    def launch(self, checkpoint: int | None) -> None:
        self._losses = Counter[Member]()
        self.launch_members(self._origins(), checkpoint)

    def poll(self) -> Outcome | None:
        self.follow_members()
        if all(member.has_completed for member in self.ranks):
            return self.finish()
        if failure := self.unfit or self.first_failure():
            self.end("stop")  # The others keep their work.
            self._commit_if_all_have_saved()
            return failure
        self._commit_if_all_have_saved()
        return self._replace_lost_supervisors()

    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        if not stop():
            asked = [member for member in self.members if member.is_running]
            for member in asked:
                member.tell("save")
            self.wait_until(lambda: stop() or all(m.answer or not m.is_running for m in asked))
            if not stop():
                error = save_error(asked) or NOT_ALL_SAVED
                return SaveResult(self._commit_if_all_have_saved(), error)
        if stop() == "pause" and (refusal := self._pause()):
            return SaveResult(None, refusal)
        self.end("stop")
        number = self._commit_if_all_have_saved()
        if all(member.has_completed for member in self.ranks):
            return SaveResult(number, NOT_ALL_SAVED, self.finish())
        stopped = Stopped(stop(), number, None if number else NOT_ALL_SAVED)
        return SaveResult(number, NOT_ALL_SAVED, self.first_failure() or stopped)

    def on_setback(self, setback: e.Setback) -> None:
        self.journal.record(setback)

    def _pause(self) -> str | None:
        """If one member cannot be saved, the others are launched again. Returns its error."""
        asked = [member for member in self.members if member.is_running]
        for member in asked:
            member.tell("pause")
        self.wait_until(
            lambda: self.watcher.must_stop() or all(m.answer or not m.is_running for m in asked)
        )
        if self.watcher.must_stop() or not (error := save_error(asked)):
            return None
        for member in asked:
            if member.ended and member.ended.phase == "paused":
                member.launch(self.state.ticket or "", None)
        return error

    def _origins(self) -> dict[Member, int | None]:
        """None lets a member go on from its own last checkpoint."""
        if not (chosen := self.state.rewound_to):
            return {member: None for member in self.members if not member.has_completed}
        parts = self.state.checkpoints[chosen].saved.members
        origins = {member: parts[member.name] for member in self.members if member.name in parts}
        for member, number in origins.items():
            if number not in member.state.checkpoints:
                raise InputError(
                    f"Worker {member.name} no longer keeps its part of checkpoint {chosen}. "
                    "Resume from a later one."
                )
        return {**origins}

    def _replace_lost_supervisors(self) -> e.Ended | None:
        for member in self.members:
            if member.is_running or member.has_completed:
                continue
            if self.watcher.stop_that_explains_an_exit():
                return None  # The loop is about to stop them all.
            self.journal.record(loss := e.Setback("crash", member.why_ended(), worker=member.name))
            self._losses[member] += 1
            if ended := retry.after_lost_supervisor(self.spec, loss, self._losses[member]):
                return ended
            member.launch(self.state.ticket or "", None)
        return None

    def _commit_if_all_have_saved(self) -> int | None:
        """That is, since the whole job's last checkpoint."""
        earlier = self.state.history[-1].members if self.state.history else {}
        parts = {
            member: retry.fallback_point(member.state) or 0
            for member in self.members
            if member.state.exit_code != 0
        }
        if parts and all(number > earlier.get(member.name, 0) for member, number in parts.items()):
            return self.commit(parts)
        return None
