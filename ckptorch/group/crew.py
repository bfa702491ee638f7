"""What it takes to supervise workers that are jobs of their own, however they recover."""

import socket
import time
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from ckptorch.base.durable import write_atomically
from ckptorch.errors import InputError
from ckptorch.group.member import Member
from ckptorch.group.worker import Order
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import Lease
from ckptorch.record.pulse import Pulse, read_pulse, write_pulse
from ckptorch.record.requests import Request
from ckptorch.sdk.scheduler import Allocation, Spread
from ckptorch.supervisor import lifecycle
from ckptorch.supervisor.hooks import CheckpointHook
from ckptorch.supervisor.lifecycle import Stop
from ckptorch.supervisor.lookout import Lookout
from ckptorch.supervisor.planner import Planner

_TICK_S = 0.05
# For orders to arrive, and for the members' supervisors to exit.
_ORDERS_S = 1.0


class Crew:
    """The job's own journal tells the whole story. Its checkpoints name those of the members."""

    restart_s = 0.0

    def __init__(
        self,
        job: JobDirectory,
        journal: Journal,
        lease: Lease,
        lookout: Lookout,
        allocation: Allocation | None,
    ) -> None:
        self.job = job
        self.spec = job.spec
        self.journal = journal
        self.state = journal.state
        self.lookout = lookout
        self.members = _muster(job, allocation)
        self.ranks = [member for member in self.members if member.name != worker_layout.LEADER]
        jitter_s = (allocation.jitter_s if allocation else 0.0) + _ORDERS_S
        self.planner = Planner(self.spec, journal, lookout, jitter_s)
        self._lease = lease
        self._can_requeue = allocation is not None
        self._hook = CheckpointHook(job)
        self._run_s = self.state.history[-1].run_s if self.state.history else 0.0
        self._review()

    def run(self) -> e.Ended:
        try:
            return self.carry()
        finally:
            for member in self.members:
                member.close()
            write_pulse(self.job.path, None)

    def carry(self) -> e.Ended:
        raise NotImplementedError

    def on_setback(self, member: Member, setback: e.Setback) -> None:
        """`setback` names the member, and no checkpoint."""
        raise NotImplementedError

    def launch(self, checkpoints: Mapping[Member, int | None], origin: int | None) -> None:
        """Returns once they all run or have ended. `origin` is the job's own checkpoint."""
        began = time.monotonic()
        if origin:
            self.journal.record(e.Restoring(origin))
        for member, checkpoint in checkpoints.items():
            member.launch(self.state.ticket or "", checkpoint)
            if member.name == worker_layout.LEADER:
                self._wait_until_up([member])
        self._wait_until_up(list(checkpoints))
        if up := next((member.state for member in checkpoints if member.is_up), None):
            started = e.Started(up.engine or "", up.engine_why or "")
            self.journal.record(e.Restored(origin, time.monotonic() - began) if origin else started)
        self.planner.note_save()

    def tick(self) -> None:
        self.lookout.nap(_TICK_S)
        for member in self.members:
            for event in member.look():
                if isinstance(event, e.Setback):
                    own = replace(event, number=None, worker=member.name, host=member.node)
                    self.on_setback(member, own)
                elif isinstance(event, e.Notice) and event.warning:
                    self.journal.warn(f"Worker {member.name}: {event.message}")
                elif isinstance(event, e.Proven):
                    self._note_proofs()
        if self.planner.is_review_due():
            self._review()

    def tell(self, order: Order, members: Iterable[Member]) -> None:
        for member in members:
            member.tell(order)

    def end(self, order: Order, members: Sequence[Member]) -> None:
        self.tell(order, members)
        while any(member.is_running for member in members):
            self.tick()

    def finish(self) -> e.Ended:
        """Once every rank has completed."""
        give_up = time.monotonic() + worker_layout.LEADERS_GRACE_S
        while self.members[0].is_running and time.monotonic() < give_up:
            self.tick()
        self.end("cancel", self.members)
        return self.failure(self.members) or e.Ended("completed", exit_code=0)

    def failure(self, members: Iterable[Member]) -> e.Ended | None:
        failed = [(m, m.ended) for m in members if m.ended and m.ended.phase == "failed"]
        for member, ended in sorted(failed, key=lambda pair: pair[1].at):
            return e.Ended("failed", f"Worker {member.name}: {ended.reason}", ended.exit_code)
        return None

    def unfit(self) -> e.Ended | None:
        for event in (event for member in self.members for event in member.events):
            if isinstance(event, e.Setback) and event.kind == "unfit":
                return lifecycle.after_unfit_node(
                    self.state, self.spec, event.reason, can_requeue=self._can_requeue
                )
        return None

    def stop_behind_an_end(self) -> Stop | None:
        """A member that ends unasked may be the first sign of an eviction."""
        return self.lookout.stop_behind_an_end() or self.planner.stop()

    def after_stop(self, stop: Stop, number: int | None) -> e.Ended:
        used_s = time.monotonic() - self.lookout.began
        ended = lifecycle.after_stop(
            self.state, self.spec, stop, used_s=used_s, can_requeue=self._can_requeue
        )
        if stop == "pause" and not number:
            ended = replace(ended, reason=f"{ended.reason} Not every worker made a checkpoint.")
        return replace(ended, stopped_at=number)

    def commit(self, parts: Mapping[Member, int]) -> int:
        """Record the members' checkpoints as one of the job's."""
        saves = [member.state.checkpoints[number].saved for member, number in parts.items()]
        saved = e.Saved(
            number=self.state.last_number + 1,
            run_s=self._run_s + time.monotonic() - self.lookout.began,
            processes=sum(each.processes for each in saves),
            memory_bytes=sum(each.memory_bytes for each in saves),
            pause_s=max(each.pause_s for each in saves),
            durable_s=max(each.durable_s for each in saves),
            logical_bytes=sum(each.logical_bytes for each in saves),
            new_bytes=sum(each.new_bytes for each in saves),
            members={member.name: number for member, number in parts.items()},
        )
        self.journal.record(saved, *lifecycle.left_behind(self.state, self.spec))
        if expired := lifecycle.expired(self.state, self.spec.checkpoint.keep):
            self.journal.record(e.Removed(expired))
        self._hook.start(self.state)
        return saved.number

    def requests(self) -> list[Request]:
        return [each for each in self.job.requests.pending() if each.kind == "checkpoint"]

    def answer(self, requests: Iterable[Request], number: int | None, error: str | None) -> None:
        for request in requests:
            self.journal.record(e.Answered(request.token, number, None if number else error))
            self.job.requests.withdraw(request)

    def _wait_until_up(self, members: Sequence[Member]) -> None:
        while any(m.is_running and not m.is_up for m in members) and not self.lookout.stop():
            self.tick()

    def _note_proofs(self) -> None:
        states = {member.name: member.state for member in self.members}
        for number, kept in list(self.state.checkpoints.items()):
            parts = [states[name].checkpoints.get(n) for name, n in kept.saved.members.items()]
            if not kept.proven and all(part and part.proven for part in parts):
                self.journal.record(e.Proven(number, "restore"))

    def _review(self) -> None:
        self._lease.check()
        pulses = [pulse for m in self.members if m.is_running and (pulse := read_pulse(m.job.path))]
        memory_bytes = sum(pulse.memory_bytes or 0 for pulse in pulses)
        cpu_percent = sum(pulse.cpu_percent or 0 for pulse in pulses)
        write_pulse(self.job.path, Pulse("running", cpu_percent, memory_bytes))
        self.planner.review(memory_bytes, self.restart_s)


def _muster(job: JobDirectory, allocation: Allocation | None) -> list[Member]:
    workers = job.spec.workers
    assert workers
    spread = allocation if workers.nodes > 1 and isinstance(allocation, Spread) else None
    nodes = (
        spread.nodes() if spread else [getattr(allocation, "node", None) or socket.gethostname()]
    )
    if len(nodes) < workers.nodes:
        raise InputError(
            f"workers.nodes is {workers.nodes}, but this allocation has {len(nodes)}. "
            "Use `ckptorch submit`, or ask for that many in your batch script."
        )
    master = socket.gethostname() if spread else "127.0.0.1"
    address = f"{master}:{worker_layout.master_port(job)}\n"
    write_atomically(job.path / worker_layout.MASTER_FILE, address.encode())
    worker_layout.link_logs(job)
    placed = {
        name: nodes[worker_layout.node_of(workers, name)] for name in worker_layout.members(workers)
    }
    return [
        Member(job, name, node, spread.step(node) if spread else (), master)
        for name, node in placed.items()
    ]
