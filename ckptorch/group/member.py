"""One worker that is a job of its own, as the whole job's supervisor sees it."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckptorch.base.durable import open_private
from ckptorch.base.processes import describe_status, log_tail, python_command
from ckptorch.group.worker import Order
from ckptorch.record import events as e
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.spec.model import Hooks, JobSpec, Limits

_NO_LIMIT = 10**9


class Member:
    def __init__(
        self, whole: JobDirectory, name: str, node: str, step: Sequence[str], master: str
    ) -> None:
        """`step` is what starts a program on `node`."""
        spec, path = (
            _own_spec(whole, name, master),
            worker_layout.member_directory(whole.path, name),
        )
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
        self.is_running = False
        """As of the last `look`, so that `events` are complete once this is false."""
        self._step = step
        self._process: subprocess.Popen[bytes] | None = None
        self._told: set[Order] = set()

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
        argv = python_command(f"{__package__}.worker", self.job.path, self.node, ticket, *chosen)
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
        self.events, self._told, self.is_running = [], set(), True

    def look(self) -> list[e.Event]:
        """What has happened since the last look."""
        if not self.is_running:
            return []
        self.is_running = self._process is not None and self._process.poll() is None
        news = self.journal.catch_up()
        self.events += news
        return news

    def tell(self, order: Order) -> None:
        if self.is_running and self._process and self._process.stdin and order not in self._told:
            self._told |= {order} - {"save"}
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{order}\n".encode())

    def last_words(self) -> str:
        """Of a supervisor that recorded no end."""
        assert self._process
        how = describe_status(self._process.returncode)
        return f"its supervisor {how}, and last said: {log_tail(self.job.log, 1)}"

    def close(self) -> None:
        """A supervisor whose input ends dies, with its processes."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.wait()


def _own_spec(whole: JobDirectory, name: str, master: str) -> JobSpec:
    spec = whole.spec
    assert spec.workers
    policy = replace(spec.checkpoint, dir=spec.checkpoint.dir and str(whole.checkpoints))
    if spec.workers.recovery == "group":
        # A rank also keeps its parts of cuts that others failed to complete.
        policy = replace(policy, every_s="never", keep=policy.keep + spec.limits.retries + 1)
    told = worker_layout.variables(whole, spec.workers, name, master)
    told["CKPTORCH_MASTER_FILE"] = str(whole.path / worker_layout.MASTER_FILE)
    leader = spec.workers.leader if name == worker_layout.LEADER else None
    return replace(
        spec,
        command=leader or spec.command,
        env=spec.env | told,
        signal=replace(spec.signal, resume=None) if leader else spec.signal,
        checkpoint=policy,
        limits=Limits(_NO_LIMIT, spec.limits.retries),
        hooks=Hooks(),
        array=None,
        workers=replace(spec.workers, member=name),
    )
