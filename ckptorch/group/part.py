"""The supervisor of one part of a group on several nodes. collective.py gives it its orders.

A part is the members that began on one node. It is a job of its own, and is saved as one image.
Its supervisor lasts through recoveries, and runs the usual loop once for each launch.
"""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path

from ckptorch.base import host, nfs
from ckptorch.base.processes import python_command
from ckptorch.errors import CkptorchError, EngineError
from ckptorch.group import messages as m
from ckptorch.group.link import LinkToGroup
from ckptorch.group.local_copy import LocalCopy
from ckptorch.group.member import Step, begin_launch
from ckptorch.group.other_parts import OtherParts
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal, log
from ckptorch.record.lease import Lease
from ckptorch.runtime import private_network
from ckptorch.runtime.processes import JobProcesses
from ckptorch.runtime.selection import NoEngineError
from ckptorch.supervisor import files
from ckptorch.supervisor.allocation import supervise
from ckptorch.supervisor.memory_kills import MemoryKills
from ckptorch.supervisor.outage import explain
from ckptorch.supervisor.retry import Stop
from ckptorch.supervisor.save_timing import SaveCost
from ckptorch.supervisor.saving import SaveCalledOffError
from ckptorch.supervisor.single_job import HELD, SingleJob
from ckptorch.supervisor.stop_watcher import WARNING
from ckptorch.supervisor.workload import Context, Outcome, SaveResult, Stopped

_ORPHAN = "ckptorch.group.orphan"
_GIVEN_UP = "the cut was given up on another node"
_LONGEST_DELIVERY_S = 300.0
_TOLD_TO_STOP = Stopped("park")


class Part(SingleJob):
    def __init__(
        self, link: LinkToGroup, launch: m.Launch, copy: LocalCopy, context: Context
    ) -> None:
        super().__init__(context, copy.path)
        self._link, self._launch, self._copy = link, launch, copy
        self._others: OtherParts | None = None
        self._save_order: m.Save | None = None
        self._finished: tuple[str, ...] = ()
        self._deliver_until: float | None = None
        self._memory_kills = MemoryKills()
        link.on_order = self._on_order

    def launch(self, checkpoint: int | None) -> Outcome | None:
        if (checkpoint or 0) != self._launch.number:
            return e.Setback("damage", f"its checkpoint {self._launch.number} is gone")
        from_copy = self._copy.has(self._launch.number)
        try:
            super().launch(checkpoint)
        except (CkptorchError, OSError) as error:
            if self._link.is_told_to_stop:
                return _TOLD_TO_STOP
            if isinstance(error, OSError) and self._others and self._others.has_met:
                return e.Ended("queued", explain(error))  # Only all together can try again.
            if isinstance(error, NoEngineError):  # Its advice to use another engine would not help.
                private_network.check_is_allowed()
            raise
        self._link.send(m.Running(from_copy))
        if checkpoint:
            self._copy.update(checkpoint, self._checkpointer.memory.room())
        return None

    def _prepare(self, processes: JobProcesses) -> None:
        if self._others and self._others.has_met:
            raise EngineError("it has to be restored again, with another installation")
        processes.peers = self._others = OtherParts(self.job, processes, self._link, self._launch)
        # It goes before the members do, so that their ends reach no other part.
        self._resources.enter_context(closing(self._others.switch))

    def poll(self) -> Outcome | None:
        try:
            outcome = super().poll()
        except EngineError:
            self._link.send(m.Failing())
            raise
        try:
            if not outcome:
                self._follow_members()
        except EngineError:
            if not self._link.is_told_to_stop:  # That is why the switch has ended.
                raise
        if self._link.is_told_to_stop:
            return outcome or _TOLD_TO_STOP
        if not self._save_order and isinstance(order := self._link.next_order(wait=False), m.Save):
            self._save_order = order
        if failure := self._copy.new_failure():
            self.journal.warn(
                "A recovery will read the shared store, since no copy of the checkpoint could be "
                f"made in checkpoint.scratch: {failure}."
            )
        return outcome

    def measure(self) -> SaveCost:
        self._memory_kills.look()
        return super().measure()

    def wants_save(self, *, is_due: bool, is_requested: bool) -> bool:
        return self._save_order is not None

    def save(
        self, stop: Callable[[], Stop | None], on_durable: Callable[[int], None]
    ) -> SaveResult:
        order, self._save_order = self._save_order, None
        if not order:  # The scheduler's signal has reached the members too.
            return SaveResult(None, outcome=Stopped(stop()))
        try:
            stored = self._store_part(order)
        except OSError as error:
            stored = m.Stored(None, explain(error), may_pass=True)
        self._link.send(stored)
        settle = self._link.wait_for(m.Settle)
        if settle:
            self._settle(settle, stored.number)
        if not (settle and settle.runs_on):
            frozen_in = stored.number if self._processes.frozen else None
            return SaveResult(stored.number, outcome=Stopped("park", frozen_in))
        return SaveResult(stored.number, stored.error)

    def _store_part(self, order: m.Save) -> m.Stored:
        """One try, since another takes all parts."""
        if order.is_last:
            self._rehearsals.abort()
        if not self._fence.wait_for_release():
            return m.Stored(None, HELD, may_pass=True)
        if not order.is_last and (shortage := self._memory_shortage()):
            return m.Stored(None, shortage)

        @cache
        def meet_the_others() -> bool:
            """Nothing that a part does after its capture may reach one that is not yet captured."""
            self._link.send(m.Captured())
            proceed = self._link.wait_for(m.Proceed)
            if not proceed or proceed.how == "give up":
                raise SaveCalledOffError(_GIVEN_UP)
            return proceed.how == "stay frozen"

        saver, times_held = self._saver, self._fence.times_held
        number = saver.save(
            is_last=meet_the_others,
            before_commit=partial(self._check_before_commit, times_held),
            may_retry=False,
        )
        if number:
            return m.Stored(number)
        if self._fence.times_held != times_held and self._fence.wait_for_release():
            self._fence.continue_again()
        error = "" if saver.error == _GIVEN_UP else saver.error
        return m.Stored(None, error, saver.storage_failed, not saver.is_hopeless)

    def _settle(self, order: m.Settle, stored: int | None) -> None:
        if self._processes.frozen and order.runs_on:
            self._checkpointer.thaw()
        if not self._rehearsals.running:
            self._saver.remove(tuple(n for n in self.state.checkpoints if n not in order.keep))
            with suppress(OSError):
                files.drop_first_contents(self._checkpointer, self.job, self.state)
        if stored and stored == order.newest and order.runs_on:
            self._copy.update(stored, self._checkpointer.memory.room())
            self._rehearsals.consider(stored, None)

    def _follow_members(self) -> None:
        assert self._others and self._processes.group
        self._others.switch.check()
        if (finished := self._processes.group.finished()) == self._finished:
            return
        # A kernel goes on sending for a program that has exited, but the switch ends with the job.
        self._deliver_until = self._deliver_until or time.monotonic() + _LONGEST_DELIVERY_S
        if self._others.is_delivering() and time.monotonic() < self._deliver_until:
            return
        # A member may exit with 0 because of the scheduler's signal, which comes here a bit later.
        if not self.watcher.stop_that_explains_an_exit():
            self._finished, self._deliver_until = finished, None
            self._link.send(m.Finished(finished, self._memory_kills.is_recent()))

    def _is_out_of_time(self) -> bool:
        return self._link.is_out_of_time or self._link.is_told_to_stop

    def _on_order(self) -> None:
        if self._link.is_told_to_stop and self._others:
            self._others.switch.kill()  # The main thread may wait for it, and it for a lost node.
        self.watcher.wake()


class _PartLease(Lease):
    """Whoever has the whole job's lease may take it at once: its last holder has been cut off."""

    def __init__(self, job: JobDirectory, link: LinkToGroup) -> None:
        super().__init__(job.path, "allocation", supersedes=lambda: True)
        self._link = link

    def __enter__(self) -> Lease:
        self._link.has_storage = super().is_safe
        return super().__enter__()

    def is_safe(self) -> bool:
        return super().is_safe() and self._link.may_run()


def _end(directory: Path, node: str, copy: LocalCopy, is_ordered: bool) -> None:
    """Either way the members go down with this program, whatever its main thread waits for."""
    try:
        copy.remove()
        if not is_ordered:
            argv = python_command(_ORPHAN, worker_layout.whole_directory(directory), node)
            os.execv(argv[0], argv)
    finally:
        os._exit(0)


def main() -> None:
    """The part's supervisor. Its arguments are DIRECTORY NODE."""
    directory, node = Path(sys.argv[1]), sys.argv[2]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    for number in (WARNING, signal.SIGTERM):  # It ends with its link, and cleans up first.
        signal.signal(number, lambda *_: None)
    nfs.revalidate_with_parents([directory])
    job = JobDirectory(directory)
    copy = LocalCopy(job)
    link = LinkToGroup(partial(_end, directory, node, copy))
    while True:
        if not isinstance(launch := link.next_order(), m.Launch):
            continue

        def admit(journal: Journal, launch: m.Launch = launch) -> bool:
            begin_launch(job, journal, launch.ticket, launch.number)
            return True

        try:
            workload = partial(Part, link, launch, copy)
            supervise(job, None, Step(node), admit, lease=_PartLease(job, link), workload=workload)
        except (CkptorchError, OSError) as error:
            log.error("%s", error)
        link.has_storage = lambda: True
        link.send(m.Idle(host.memory_headroom()))
