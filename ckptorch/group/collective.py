"""`recovery: group` under an engine that saves processes, on several nodes.

Each node's members are a *part*, with a supervisor of its own (part.py). A *cut* is a checkpoint of
every part, all captured before any runs on. After a death or a lost node, all go back to the last
cut inside the allocation. docs/internals/groups.md has the steps, and why they are enough.
"""

import errno
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from ckptorch.base import host
from ckptorch.group import messages as m
from ckptorch.group import placement
from ckptorch.group.link import BEAT_S, LOST_AFTER_BEATS
from ckptorch.group.part_handle import PartHandle
from ckptorch.group.workers import NOT_ALL_SAVED, Workers, allocated_nodes, too_few_nodes
from ckptorch.network import key
from ckptorch.network.interface import address_of
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.messages import read_pulse
from ckptorch.supervisor import retry, saving
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.save_timing import SaveCost
from ckptorch.supervisor.workload import Context, Outcome, SaveResult, Stopped

T = TypeVar("T")

_NO_ROOM = "Too few nodes are left, or with too little memory, for all of the job's workers."
_SHARED_FILES = (
    "Workers that began on different nodes count as somebody else to each other. If they write "
    "to one file, list it in checkpoint.ignore."
)
_FIREWALL = (
    "The job's private network needs that. If the site keeps nodes from connecting to each other, "
    "set `engine: signal` and let the ranks save themselves."
)
_PATIENCE_S = 30.0
_STORAGE_NAP_S = 0.5


class Collective(Workers):
    def __init__(self, context: Context) -> None:
        job, workers = context.job, context.job.spec.workers
        assert workers
        self._workers = workers
        self._steps = allocated_nodes(job, context.allocation)
        # Without a checkpoint, nothing says whether fewer nodes have the room.
        if len(self._steps) < workers.nodes and not context.journal.state.has_saved_work:
            raise too_few_nodes(workers.nodes, len(self._steps))
        self._parts = [
            PartHandle(job, name, self._ping, context.watcher.wake)
            for name in worker_layout.parts(workers)
        ]
        super().__init__(context, self._parts)
        worker_layout.link_logs_of_parts(job, workers)
        key.renew(job.path)
        self._room = dict.fromkeys(self._steps, host.memory_headroom())
        self._peak_bytes = {part.name: 0 for part in self._parts}
        self._recovering: tuple[e.Setback, float] | None = None
        """The cause, and when it came about."""

    # Launching

    def launch(self, checkpoint: int | None) -> Outcome | None:
        began, self._origin = time.monotonic(), checkpoint
        self._setback: e.Setback | None = None
        self.unfit = None
        self._leader_must_end_at: float | None = None
        numbers = self.state.checkpoints[checkpoint].saved.members if checkpoint else {}
        if not (hosts := self._place(numbers)):
            return self._give_up_allocation()
        unavailable = {*hosts.values(), *self.state.lost_hosts}
        self.journal.record(e.Placed(hosts, tuple(n for n in self._steps if n not in unavailable)))
        if checkpoint:
            self.journal.record(e.Restoring(checkpoint))
        token, is_local = os.urandom(8).hex(), len({*hosts.values()}) == 1
        for part in self._parts:
            order = m.Launch(self.state.ticket or "", numbers.get(part.name, 0), token, is_local)
            part.launch_on(hosts[part.name], self._steps[hosts[part.name]], order)
        if ready := self._wait_for_rollbacks():
            switches = {address_of(n): (each.host, each.port) for n, each in enumerate(ready)}
            self._send_to_all(m.Connect(switches))
        if not (ready and (running := self._gather(m.Running, is_urgent=True))):
            return self._after_failed_launch()
        self.record_launch(self._parts[0], checkpoint, began)
        if self._recovering:
            (cause, since), self._recovering = self._recovering, None
            pairs = zip(self._parts, running, strict=True)
            read = {part.node: None for part, each in pairs if checkpoint and not each.from_copy}
            seconds = time.monotonic() - since
            self.journal.record(e.Recovered(e.narrate(cause) or "", checkpoint, seconds, (*read,)))
        return None

    def _wait_for_rollbacks(self) -> list[m.Ready] | None:
        """A directory that one part has made is empty only once the others have rolled back."""
        before = None
        while ready := self._gather(m.Ready, is_urgent=True):
            left = sum(each.directories_left for each in ready)
            if left in (0, before):
                break
            before = left
            self._send_to_all(m.RemoveDirectories())
        return ready

    def _place(self, numbers: dict[str, int]) -> dict[str, str] | None:
        sizes = dict(self._peak_bytes)
        for part in self._parts:
            if kept := part.state.checkpoints.get(numbers.get(part.name, 0)):
                sizes[part.name] = max(sizes[part.name], kept.saved.memory_bytes)
        granted, lost = self.state.granted_bytes or sys.maxsize, self.state.lost_hosts
        room = {n: min(free, granted) for n, free in self._room.items() if n not in lost}
        return placement.place(sizes, room, {part.name: part.node for part in self._parts})

    def _give_up_allocation(self) -> e.Ended:
        if not (self.state.lost_hosts and self.context.allocation):
            return e.Ended("paused", f"{_NO_ROOM} Resume it with more nodes or more memory.")
        used_s = time.monotonic() - self.watcher.began
        ended = retry.after_stop(
            self.state, self.spec, "deadline", None, may_pass=False, used_s=used_s, can_requeue=True
        )
        return replace(ended, reason=f"{_NO_ROOM} {ended.reason or ''}".strip())

    def _after_failed_launch(self) -> Outcome:
        if not self._is_broken():
            return Stopped(self.watcher.stop())
        outcome = self._wind_up()
        for part in self._parts:
            if part.ended and part.ended.phase == "queued" and not self.unfit:
                raise OSError(errno.EIO, part.ended.reason)  # The loop waits for the storage.
        return outcome

    # Running

    def poll(self) -> Outcome | None:
        self.follow_members()
        if self._is_broken():
            return self._wind_up()
        replies = list(filter(None, (part.reply(m.Finished) for part in self._parts)))
        unfinished = {*worker_layout.members(self._workers)}.difference(
            *(each.members for each in replies)
        )
        if unfinished - {worker_layout.LEADER}:
            return None
        now = time.monotonic()
        self._leader_must_end_at = self._leader_must_end_at or now + worker_layout.LEADERS_GRACE_S
        if unfinished and now < self._leader_must_end_at:
            return None
        if is_doubtful := any(each.after_memory_kill for each in replies):
            self.journal.warn(retry.COMPLETED_AFTER_MEMORY_KILL)
        return e.Ended("completed", exit_code=0, out_of_memory=is_doubtful)

    def measure(self) -> SaveCost:
        for part in self._parts:
            if (pulse := read_pulse(part.job.path)) and pulse.memory_bytes:
                self._peak_bytes[part.name] = max(self._peak_bytes[part.name], pulse.memory_bytes)
        return super().measure()

    def wants_save(self, *, is_due: bool, is_requested: bool) -> bool:
        return is_due or is_requested

    def on_setback(self, setback: e.Setback) -> None:
        if setback.kind == "rehearsal":
            self.journal.record(setback)
        elif setback.kind != "save":  # Those are recorded once for the whole cut.
            self._setback = self._setback or setback

    # Cuts

    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        tries = 0
        while True:
            began, tries = time.monotonic(), tries + 1
            result, may_retry = self._cut(stop, on_durable)
            if result.number or result.outcome:
                return result
            if result.may_pass and stop() == "deadline" and self._has_time_left():
                time.sleep(_STORAGE_NAP_S)
                continue
            allowed = saving.allowed_tries(self.spec, took_s=time.monotonic() - began)
            if not may_retry or tries >= allowed or self.watcher.is_past_deadline():
                self.journal.record(e.Setback("save", result.error or NOT_ALL_SAVED))
                return result
            time.sleep(0.05 * tries)

    def _has_time_left(self) -> bool:
        return self.watcher.deadline is not None and not self._ping().is_out_of_time

    def _cut(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> tuple[SaveResult, bool]:
        """One try. Also says whether another might succeed."""
        if (reason := stop()) and self.watcher.job_was_signalled():
            return SaveResult(None, NOT_ALL_SAVED, Stopped(reason)), False
        self._send_to_all(m.Save(is_last=reason not in (None, "pause")))
        self.wait_until(
            lambda: (
                all(part.reply(m.Captured) for part in self._parts)
                or any(part.reply(m.Stored) for part in self._parts)
                or self._is_broken()
                or self.watcher.stop() == "cancel"
            )
        )
        reason, is_whole = stop(), all(part.reply(m.Captured) for part in self._parts)
        self._send_to_all(
            m.Proceed(("stay frozen" if reason else "run on") if is_whole else "give up")
        )
        if not (stored := self._gather(m.Stored)):
            outcome = self._wind_up() if self._is_broken() else Stopped("cancel")
            return SaveResult(None, NOT_ALL_SAVED, outcome), False
        pairs = list(zip(self._parts, stored, strict=True))
        if failed := [(part, each) for part, each in pairs if not each.number]:
            self._settle(runs_on=True)
            part, first = max(failed, key=lambda pair: bool(pair[1].error))
            result = SaveResult(None, f"on {part.node}, {first.error}", may_pass=first.may_pass)
            return result, first.may_retry
        try:
            self.context.lease.check()
            self._origin = number = self.commit({part: each.number or 0 for part, each in pairs})
        except OSError:
            self._settle(runs_on=True)
            raise
        self._settle(runs_on=not reason)
        on_durable(number)
        return SaveResult(number, outcome=Stopped(reason, number) if reason else None), False

    def _settle(self, *, runs_on: bool) -> None:
        cuts = {number: kept.saved.members for number, kept in self.state.checkpoints.items()}
        newest = cuts.get(retry.fallback_point(self.state) or 0, {})
        for part in self._parts:
            keep = tuple(cut[part.name] for cut in cuts.values())
            part.send(m.Settle(keep, newest.get(part.name), runs_on))
        if not runs_on:
            self._wait_for_all_to_end()

    # Ending

    def close(self) -> None:
        for part in self._parts:
            part.tell("stop")
        self._wait_for_all_to_end()

    def shut_down(self) -> None:
        for part in self._parts:
            part.dismiss()
        super().close()

    def _wait_for_all_to_end(self) -> None:
        """One that is stuck, as on storage that fails, loses its supervisor."""

        def have_ended() -> bool:
            busy = [part for part in self._parts if part.is_running]
            # Only a part that is to be launched again has to count as lost first.
            return not busy or (all(part.has_exited for part in busy) and self.watcher.must_stop())

        self.wait_until(have_ended, _PATIENCE_S)
        for part in self._parts:
            if part.is_running and not part.has_exited:
                part.dismiss()
        self.wait_until(have_ended)

    def _is_broken(self) -> bool:
        return any(
            not p.is_running or p.has_exited or p.reply(m.Failing) or p.reply(m.Unreachable)
            for p in self._parts
        )

    def _wind_up(self) -> Outcome:
        """End all parts, and return the cause."""
        since = time.monotonic()
        if any(part.is_lost for part in self._parts):
            since -= LOST_AFTER_BEATS * BEAT_S
        first = next((part for part in self._parts if not part.is_running), self._parts[0])
        unreachable = self._unreachable_node()  # Before any switch is ended.
        self.close()
        signalled = [p for p in self._parts if p.has_exited or (p.ended and p.ended.keeps_ticket)]
        if signalled and (stop := self.watcher.stop_that_explains_an_exit()):
            return Stopped(stop)
        for part in self._parts:
            if idle := part.reply(m.Idle):
                self._room[part.node] = idle.free_bytes
        # Each of these can bring about those after it, so the first that there is is the cause.
        causes = [
            *self._lost_nodes(),
            self._setback,
            *(e.Setback("crash", part.why_ended(), host=part.node) for part in signalled),
            self.unfit,
        ]
        cause = next(filter(None, causes), None)
        if not cause and (failure := self.first_failure()):
            reason = f"{failure.reason} {_SHARED_FILES}" if failure.conflicts else failure.reason
            return replace(failure, reason=reason)
        cause = cause or unreachable or e.Setback("crash", first.why_ended(), host=first.node)
        if cause.kind == "lost":
            self.journal.record(*self._lost_nodes()[1:])  # The loop records the first.
        elif cause is self._setback:
            cause = replace(cause, number=self._origin)
        self._recovering = self._recovering or (cause, since)
        return cause

    def _unreachable_node(self) -> e.Setback | None:
        """Either end may be at fault, but a firewall more often keeps connections out than in."""
        nodes = {address_of(number): part.node for number, part in enumerate(self._parts)}
        for part in self._parts:
            if found := part.reply(m.Unreachable):
                node = nodes[found.address]
                reason = f"Node {part.node} cannot connect to {node}: {found.error}. {_FIREWALL}"
                return e.Setback("unfit", reason, host=node)
        return None

    def _lost_nodes(self) -> list[e.Setback]:
        """Not one whose supervisor has exited on an order, and not this very node."""
        here = next(iter(self._steps))
        lost = {
            part.node: part.why_ended()
            for part in self._parts
            if part.is_lost and not (part.has_exited and (part.is_dismissed or part.node == here))
        }
        return [e.Setback("lost", reason, host=node) for node, reason in lost.items()]

    # Talking to all parts

    def _ping(self) -> m.Ping:
        """Called on other threads, and does no I/O."""
        allocation = self.context.allocation
        is_out_of_time = self.watcher.is_past_deadline(allocation.jitter_s if allocation else 0.0)
        return m.Ping(self.context.lease.is_safe(), is_out_of_time)

    def _send_to_all(self, order: m.Order) -> None:
        for part in self._parts:
            part.send(order)

    def _gather(self, kind: type[T], *, is_urgent: bool = False) -> list[T] | None:
        """Each part's reply. None if one fails first, or the job is cancelled."""

        def replies() -> list[T]:
            return list(filter(None, (part.reply(kind) for part in self._parts)))

        def is_called_off() -> bool:
            stop = self.watcher.stop()
            return self._is_broken() or stop == "cancel" or (is_urgent and stop is not None)

        self.wait_until(lambda: len(replies()) == len(self._parts) or is_called_off())
        return replies() if len(replies()) == len(self._parts) else None
