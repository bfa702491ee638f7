"""What all kinds of recovery share: launching members that are jobs of their own, and following
their journals. The whole job's checkpoints only name those of its members."""

import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from ckptorch.base.durable import write_atomically
from ckptorch.errors import InputError
from ckptorch.group.member import Command, Member, worker_spec
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.messages import Pulse, read_pulse, write_pulse
from ckptorch.sdk.scheduler import Allocation, Spread
from ckptorch.supervisor import retry
from ckptorch.supervisor.save_timing import SaveCost
from ckptorch.supervisor.workload import Context, Workload

NOT_ALL_SAVED = "not every worker could save"


class Workers(Workload):
    tick_s = 0.05
    stop_delay_s = 1.0  # For commands to arrive, and for the members' supervisors to exit.
    restart_s = 0.0

    def __init__(self, context: Context, members: Sequence[Member] = ()) -> None:
        """By default, each worker is a member."""
        super().__init__(context)
        self.members = members or _place_members(self.job, context.allocation)
        self.ranks = [member for member in self.members if member.name != worker_layout.LEADER]
        self.unfit: e.Setback | None = None
        """Set once a member has found that its node cannot run it."""
        self._earlier_run_s = self.state.history[-1].run_s if self.state.history else 0.0

    @abstractmethod
    def on_setback(self, setback: e.Setback) -> None:
        """`setback` is a member's. It names the member, and no checkpoint."""

    def launch_members(self, checkpoints: Mapping[Member, int | None], origin: int | None) -> None:
        """Returns once they all run or have ended. `origin` is the whole job's checkpoint."""
        began = time.monotonic()
        if origin:
            self.journal.record(e.Restoring(origin))
        for member, checkpoint in checkpoints.items():
            member.launch(self.state.ticket or "", checkpoint)
            if member.name == worker_layout.LEADER:
                self._wait_until_up([member])
        self._wait_until_up(list(checkpoints))
        if up := next((member for member in checkpoints if member.is_up), None):
            self.record_launch(up, origin, began)

    def record_launch(self, up: Member, origin: int | None, began: float) -> None:
        started = e.Started(up.state.engine or "", up.state.engine_why or "")
        self.journal.record(e.Restored(origin, time.monotonic() - began) if origin else started)

    def measure(self) -> SaveCost:
        pulses = [pulse for m in self.members if m.is_running and (pulse := read_pulse(m.job.path))]
        memory_bytes = sum(pulse.memory_bytes or 0 for pulse in pulses)
        cpu_percent = sum(pulse.cpu_percent or 0 for pulse in pulses)
        write_pulse(self.job.path, Pulse("running", cpu_percent, memory_bytes))
        return SaveCost(memory_bytes, self.restart_s)

    def close(self) -> None:
        try:
            if self.watcher.stop() == "cancel":
                self.end("cancel")
        finally:
            for member in self.members:
                member.close()
            write_pulse(self.job.path, None)

    def follow_members(self) -> None:
        """Take over from the members' journals what concerns the whole job."""
        for member in self.members:
            for event in member.look():
                if isinstance(event, e.Setback):
                    own = member.attribute(event)
                    if event.kind == "unfit":
                        self.unfit = self.unfit or own
                    else:
                        self.on_setback(own)
                elif isinstance(event, e.Notice) and event.warning:
                    self.journal.warn(f"{member.title}: {event.message}")
                elif isinstance(event, e.RolledBack):
                    self.journal.record(event)
                elif isinstance(event, e.Proven):
                    self._note_proofs()

    def wait_until(self, condition: Callable[[], object], timeout: float = float("inf")) -> None:
        give_up = time.monotonic() + timeout
        while not condition() and time.monotonic() < give_up:
            self.watcher.nap(self.tick_s)
            self.context.outage.wait_out(self.follow_members)

    def end(self, command: Command) -> None:
        for member in self.members:
            member.tell(command)
        self.wait_until(lambda: not any(member.is_running for member in self.members))

    def finish(self) -> e.Ended:
        """Call this once every rank has completed."""
        self.wait_until(lambda: not self.members[0].is_running, worker_layout.LEADERS_GRACE_S)
        self.end("cancel")
        return self.first_failure() or e.Ended("completed", exit_code=0)

    def first_failure(self) -> e.Ended | None:
        failed = [(m, m.ended) for m in self.members if m.ended and m.ended.phase == "failed"]
        for member, ended in sorted(failed, key=lambda pair: pair[1].at):
            reason = f"{member.title}: {ended.reason}"
            return e.Ended("failed", reason, ended.exit_code, out_of_memory=ended.out_of_memory)
        stuck = [m.ended for m in self.members if m.ended and m.ended.conflicts]
        if paths := tuple(dict.fromkeys(path for ended in stuck for path in ended.conflicts)):
            return e.Ended("paused", stuck[0].reason, conflicts=paths)
        return None

    def commit(self, parts: Mapping[Member, int]) -> int:
        """Record the members' checkpoints as one of the whole job's."""
        saves = [member.state.checkpoints[number].saved for member, number in parts.items()]
        saved = e.Saved(
            number=self.state.last_number + 1,
            run_s=self._earlier_run_s + time.monotonic() - self.watcher.began,
            processes=sum(each.processes for each in saves),
            memory_bytes=sum(each.memory_bytes for each in saves),
            pause_s=max(each.pause_s for each in saves),
            durable_s=max(each.durable_s for each in saves),
            logical_bytes=sum(each.logical_bytes for each in saves),
            new_bytes=sum(each.new_bytes for each in saves),
            members={member.name: number for member, number in parts.items()},
        )
        self.journal.record(saved, *retry.superseded(self.state, self.spec))
        if expired := retry.expired(self.state, self.spec.checkpoint.keep):
            self.journal.record(e.Removed(expired))
        return saved.number

    def _wait_until_up(self, members: Sequence[Member]) -> None:
        self.wait_until(
            lambda: all(m.is_up or not m.is_running for m in members) or self.watcher.stop()
        )

    def _note_proofs(self) -> None:
        states = {member.name: member.state for member in self.members}
        for number, kept in list(self.state.checkpoints.items()):
            parts = [states[name].checkpoints.get(n) for name, n in kept.saved.members.items()]
            if not kept.proven and all(part and part.proven for part in parts):
                self.journal.record(e.Proven(number, "restore"))


def save_error(asked: Iterable[Member]) -> str | None:
    """Why one of the members that were asked to save could not, and runs on."""
    errors = (f"worker {m.name}: {m.answer.error}" for m in asked if m.answer and m.answer.error)
    return next(errors, None)


def allocated_nodes(job: JobDirectory, allocation: Allocation | None) -> dict[str, list[str]]:
    """The allocation's nodes, this one first, each with what starts a program there."""
    assert job.spec.workers
    if job.spec.workers.nodes > 1 and isinstance(allocation, Spread):
        return {node: allocation.step(node) for node in allocation.nodes()}
    return {getattr(allocation, "node", None) or socket.gethostname(): []}


def too_few_nodes(wanted: int, granted: int) -> InputError:
    return InputError(
        f"workers.nodes is {wanted}, but this allocation has {granted}. "
        "Use `ckptorch submit`, or ask for that many in your batch script."
    )


def _place_members(job: JobDirectory, allocation: Allocation | None) -> list[Member]:
    workers, nodes = job.spec.workers, list(allocated_nodes(job, allocation).items())
    assert workers
    if len(nodes) < workers.nodes:
        raise too_few_nodes(workers.nodes, len(nodes))
    master = socket.gethostname() if workers.nodes > 1 else "127.0.0.1"
    address = f"{master}:{worker_layout.master_port(job)}\n"
    write_atomically(job.path / worker_layout.MASTER_FILE, address.encode())
    worker_layout.link_logs(job)
    return [
        Member(
            job, name, worker_spec(job, name, master), *nodes[worker_layout.node_of(workers, name)]
        )
        for name in worker_layout.members(workers)
    ]
