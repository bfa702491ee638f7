"""One worker that is a job of its own: its supervisor, and the whole job's handle on that.

Commands reach the worker's supervisor on standard input, which srun carries to other nodes at once.
A signal through srun would reach the worker's own processes too, and a file may take a minute to
show on NFS.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ckptorch.base.durable import open_private
from ckptorch.base.processes import describe_status, log_tail, python_command
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.lease import STALE_S
from ckptorch.record.messages import Kind
from ckptorch.sdk.scheduler import Outlook, Submission
from ckptorch.spec.model import Hooks, JobSpec, Limits
from ckptorch.supervisor.allocation import supervise
from ckptorch.supervisor.outage import Outage
from ckptorch.supervisor.stop_watcher import WARNING

Command = Literal["save", "pause", "stop", "cancel"]
"""After `save` and `pause` a member runs on if it cannot be saved, but not after `stop`."""

_REPEATABLE: set[Command] = {"save", "pause"}
_REQUESTS: dict[bytes, Kind] = {b"save\n": "checkpoint", b"pause\n": "pause", b"cancel\n": "cancel"}
_NO_LIMIT = 10**9
_LONGEST_NAP_S = 5.0


class Member:
    def __init__(
        self,
        whole: JobDirectory,
        name: str,
        spec: JobSpec,
        node: str = "",
        step: Sequence[str] = (),
    ) -> None:
        """`step` is what starts a program on `node`."""
        path = worker_layout.member_directory(whole.path, name)
        if JobDirectory.exists_at(path):
            self.job = JobDirectory(path)
            self.job.update(spec)
        else:
            self.job = JobDirectory.create(path, spec)
        self.name = name
        self.node = node
        self.journal = self.job.journal()
        self.state = self.journal.state
        self.events: list[e.Event] = []
        """Since it was last launched."""
        self.answer: e.Answered | None = None
        """To the last `save` or `pause` command."""
        self.is_running = False
        """As of the last `look`, so that `events` are complete once this is false."""
        self._step = step
        self._process: subprocess.Popen[bytes] | None = None
        self._told: set[Command] = set()
        self._quiet_since = self._read_at = 0.0

    @property
    def title(self) -> str:
        return f"Worker {self.name}"

    @property
    def has_completed(self) -> bool:
        return not self.is_running and self.state.exit_code == 0

    @property
    def is_up(self) -> bool:
        return any(isinstance(event, e.Started | e.Restored) for event in self.events)

    @property
    def ended(self) -> e.Ended | None:
        """None also if its supervisor was killed."""
        return next((event for event in self.events if isinstance(event, e.Ended)), None)

    def launch(self, ticket: str, checkpoint: int | None) -> None:
        self.close()
        chosen = [] if checkpoint is None else [str(checkpoint)]
        argv = python_command(__name__, self.job.path, self.node, ticket, *chosen)
        with open(self.job.log, "ab", opener=open_private) as log:
            self._process = subprocess.Popen(
                [*self._step, *argv],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        self.events, self._told, self.answer, self.is_running = [], set(), None, True
        self._quiet_since = time.monotonic()

    def look(self) -> list[e.Event]:
        """What has happened since the last look."""
        if not self.is_running:
            return []
        is_running = self._is_busy()
        # The longer it has had nothing to say, the less often the file server is asked.
        now = time.monotonic()
        if is_running and now - self._read_at < min((now - self._quiet_since) / 20, _LONGEST_NAP_S):
            return []
        news, self._read_at = self.journal.catch_up(), now
        if news:
            self._quiet_since = now
        self.is_running = is_running  # Not before, since the journal may fail to be read.
        self.events += news
        self.answer = next((each for each in news if isinstance(each, e.Answered)), self.answer)
        return news

    def tell(self, command: Command) -> None:
        self._quiet_since = time.monotonic()
        if command in _REPEATABLE:
            self.answer = None
        if self.is_running and self._process and self._process.stdin and command not in self._told:
            self._told |= {command} - _REPEATABLE
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{command}\n".encode())

    def why_ended(self) -> str:
        if self.ended:
            return self.ended.reason or "it did not save"
        assert self._process
        how = describe_status(self._process.returncode)
        return f"its supervisor {how}, and last said: {log_tail(self.job.log, 1)}"

    def close(self) -> None:
        """A supervisor whose input ends dies, with its processes."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.wait()

    def attribute(self, setback: e.Setback) -> e.Setback:
        """One of its own setbacks, as the whole job records it."""
        return replace(setback, number=None, worker=self.name, host=self.node)

    def _is_busy(self) -> bool:
        return self._process is not None and self._process.poll() is None


def own_spec(whole: JobDirectory, name: str) -> JobSpec:
    """Without what is the whole job's concern."""
    spec = whole.spec
    assert spec.workers
    policy = replace(spec.checkpoint, dir=spec.checkpoint.dir and str(whole.checkpoints))
    if spec.workers.recovery == "group":
        # A rank also keeps its parts of cuts that others failed to complete.
        policy = replace(policy, every_s="never", keep=policy.keep + spec.limits.retries + 1)
    return replace(
        spec,
        checkpoint=policy,
        limits=Limits(_NO_LIMIT, spec.limits.retries),
        hooks=Hooks(),
        array=None,
        workers=replace(spec.workers, member=name),
    )


def worker_spec(whole: JobDirectory, name: str, master: str) -> JobSpec:
    spec = own_spec(whole, name)
    assert spec.workers
    told = worker_layout.variables(whole, spec.workers, name, master)
    told["CKPTORCH_MASTER_FILE"] = str(whole.path / worker_layout.MASTER_FILE)
    leader = spec.workers.leader if name == worker_layout.LEADER else None
    return replace(
        spec,
        command=leader or spec.command,
        env=spec.env | told,
        signal=replace(spec.signal, resume=None) if leader else spec.signal,
    )


def begin_launch(job: JobDirectory, journal: Journal, ticket: str, checkpoint: int | None) -> None:
    """Without a `checkpoint`, the member goes on from its own last one. 0 is the beginning."""
    job.requests.withdraw(*job.requests.pending())
    if journal.state.ticket != ticket:
        journal.record(e.Submitted(None, ticket))
    journal.record(e.Advanced())  # The whole job judges progress, as it knows of evictions.
    if checkpoint is not None:
        journal.record(e.Rewound(checkpoint))


@dataclass(frozen=True)
class Step:
    """A share of the job's allocation. The deadline and the requeue are the job's own concern."""

    node: str
    id = ""
    task = None
    jitter_s = 0.0

    def outlook(self) -> Outlook:
        return Outlook()

    def requeue(self, submission: Submission) -> str:
        return self.id


def _read_commands(job: JobDirectory) -> None:
    # Not sys.stdin, whose lock this thread would hold while Python exits.
    with open(0, "rb", buffering=0, closefd=False) as commands:
        for command in commands:
            if command == b"stop\n":
                os.kill(os.getpid(), WARNING)
            else:
                Outage().wait_out(partial(job.requests.post, _REQUESTS[command]))
    os._exit(1)  # The job's supervisor is dead. This takes the member's processes down too.


def main() -> None:
    """The worker's supervisor. Its arguments are DIRECTORY NODE TICKET [CHECKPOINT]."""
    directory, node, ticket, *checkpoint = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(WARNING, lambda *_: None)  # A command may come just after the end.
    job = JobDirectory(Path(directory))

    def admit(journal: Journal) -> bool:
        begin_launch(job, journal, ticket, int(checkpoint[0]) if checkpoint else None)
        threading.Thread(target=_read_commands, args=(job,), daemon=True).start()
        return True

    supervise(job, None, Step(node), admit, lease_wait_s=1.5 * STALE_S)
