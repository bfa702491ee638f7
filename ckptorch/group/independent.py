"""`recovery: worker`. Each member saves and recovers by itself, and all stop for the deadline."""

from collections import Counter

from ckptorch.errors import EngineError, InputError
from ckptorch.group.crew import Crew
from ckptorch.group.member import Member
from ckptorch.record import events as e
from ckptorch.supervisor import lifecycle
from ckptorch.supervisor.lifecycle import Stop


class Independent(Crew):
    def carry(self) -> e.Ended:
        self._relaunches = Counter[Member]()
        self.launch(self._origins(), max(self.state.checkpoints, default=None))
        while not all(member.has_completed for member in self.ranks):
            if ended := self.failure(self.members) or self.unfit():
                self._save_and_stop()
                return ended
            if stop := self.planner.stop() or self._replace_lost_supervisors():
                return self._after(stop)
            if self.requests():
                self._save_on_request()
            self._commit_if_all_have_saved()
            self.tick()
        return self.finish()

    def on_setback(self, member: Member, setback: e.Setback) -> None:
        self.journal.record(setback)

    def _origins(self) -> dict[Member, int | None]:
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

    def _replace_lost_supervisors(self) -> Stop | None:
        for member in self.members:
            if member.is_running or member.has_completed:
                continue
            if stop := self.stop_behind_an_end():
                return stop
            reason = (member.ended and member.ended.reason) or member.last_words()
            self.journal.record(e.Setback("crash", reason, worker=member.name))
            self._relaunches[member] += 1
            if self._relaunches[member] > self.spec.limits.retries:
                raise EngineError(f"Worker {member.name} was lost again and again: {reason}")
            member.launch(self.state.ticket or "", None)
        return None

    def _after(self, stop: Stop) -> e.Ended:
        if stop == "cancel":
            self.end("cancel", self.members)
            return self.after_stop(stop, None)
        number = self._save_and_stop()
        if all(member.has_completed for member in self.ranks):
            return self.finish()
        return self.failure(self.members) or self.after_stop(self.lookout.stop() or stop, number)

    def _save_and_stop(self) -> int | None:
        self.end("stop", self.members)
        number = self._commit_if_all_have_saved()
        self.answer(self.requests(), number, "not every worker could save")
        return number

    def _save_on_request(self) -> None:
        requests = self.requests()
        asked = {member: len(member.events) for member in self.members if member.is_running}
        self.tell("save", asked)

        def answers(member: Member) -> list[e.Answered]:
            return [each for each in member.events[asked[member] :] if isinstance(each, e.Answered)]

        while any(member.is_running and not answers(member) for member in asked):
            if self.planner.stop():
                return
            self.tick()
        errors = (
            f"worker {m.name}: {each.error}" for m in asked for each in answers(m) if each.error
        )
        error = next(errors, "not every worker could save")
        self.answer(requests, self._commit_if_all_have_saved(), error)

    def _commit_if_all_have_saved(self) -> int | None:
        """Since the job's last checkpoint."""
        earlier = self.state.history[-1].members if self.state.history else {}
        parts = {
            member: lifecycle.fallback_point(member.state) or 0
            for member in self.members
            if member.state.exit_code != 0
        }
        if parts and all(number > earlier.get(member.name, 0) for member, number in parts.items()):
            return self.commit(parts)
        return None
