"""A group as one job: a shell starts the members, and an engine saves them all in one image."""

import shlex
import time
from contextlib import suppress
from pathlib import Path

from ckptorch.errors import EngineError
from ckptorch.network import interface
from ckptorch.record import worker_layout
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime.environment import argv_of
from ckptorch.runtime.scratch import Scratch
from ckptorch.runtime.stage import JobStage

# A part outlasts its members, to deliver what they sent last and to be in the group's later cuts.
_STAY = "while :; do sleep 86400; done"
_NOTE_PID = 'echo $$ >"$0" && exec "$@"'


class GroupShell:
    """Each member leaves its pid and its status in files that are saved with the job."""

    def __init__(self, job: JobDirectory, scratch: Scratch, stage: JobStage) -> None:
        assert job.spec.workers
        self._job = job
        self._workers = job.spec.workers
        self._scratch = scratch
        self._stage = stage
        self._members = worker_layout.members_in_image(self._workers)
        self._is_part = worker_layout.is_part(job.spec)
        self._give_up_at: float | None = None
        for member in self._members:
            worker_layout.member_directory(job.path, member).mkdir(parents=True, exist_ok=True)
        worker_layout.link_logs(job, next(filter(str.isdecimal, self._members)))

    def command(self) -> str:
        end = f"wait; {_STAY}" if self._is_part else "wait"
        return "\n".join(["exec >/dev/null 2>&1", *map(self._line, self._members), end])

    def finished(self) -> tuple[str, ...]:
        return tuple(member for member in self._members if self._read(member, "exit") == 0)

    def exit_status(self, *, all_ended: bool) -> int | None:
        """The first failure, or 0 once every rank has succeeded. Raises if one was killed.

        A part never succeeds by itself.
        """
        ended = {m: status for m in self._members if (status := self._read(m, "exit")) is not None}
        for member, status in ended.items():
            self._stage.raise_if_killed(status, member)
        failure = next(filter(None, ended.values()), 0)
        is_unfinished = ended.keys() < {*ended, *worker_layout.ranks(self._workers)}
        if not failure and (is_unfinished or self._is_part):
            return None
        wait_s = worker_layout.DEATH_NOTICE_S if failure else worker_layout.LEADERS_GRACE_S
        self._give_up_at = self._give_up_at or time.monotonic() + wait_s
        is_over = all_ended or len(ended) == len(self._members)
        return failure if is_over or time.monotonic() > self._give_up_at else None

    def check_all_alive(self) -> None:
        """The job must be frozen."""
        # All are named: the one that died first often takes others with it.
        if ended := [f"worker {member}" for member in self._members if self._has_failed(member)]:
            raise EngineError(f"{' and '.join(ended)} had ended when the group was frozen")

    def _has_failed(self, member: str) -> bool:
        pid, status = self._read(member, "pid"), self._read(member, "exit")
        return bool(status or (status is None and pid and not self._is_alive(pid)))

    def _line(self, member: str) -> str:
        job, notes = self._job, self._scratch.inside.members
        command = self._workers.leader if member == worker_layout.LEADER else job.spec.command
        assert command
        for_pytorch = {
            # The node's name does not lead to the group's own network.
            "GLOO_SOCKET_IFNAME": interface.NAME if self._is_part else "lo",
            "USE_LIBUV": "0",  # libuv opens an io_uring, which CRIU (4.2) cannot dump.
        }
        told = {name: text for name, text in for_pytorch.items() if name not in job.spec.env}
        master = interface.address_of(0) if self._is_part else "127.0.0.1"
        told |= worker_layout.variables(job, self._workers, member, master)
        argv = [
            *("env", *map("=".join, told.items())),
            *("/bin/sh", "-c", _NOTE_PID, str(notes / f"{member}.pid")),
            *argv_of(command),
        ]
        logs = worker_layout.member_directory(Path(job.view().directory), member)
        out, err, report = (
            shlex.quote(str(path))
            for path in (logs / job.stdout.name, logs / job.stderr.name, notes / f"{member}.exit")
        )
        return f"{{ {shlex.join(argv)} >>{out} 2>>{err}; echo $? >{report}; }} &"

    def _read(self, member: str, what: str) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self._scratch.members / f"{member}.{what}").read_text())
        return None

    def _is_alive(self, pid: int) -> bool:
        status = self._stage.container.root / f"proc/{pid}/status"
        with suppress(OSError):
            return b"\nState:\tZ" not in status.read_bytes()
        return False
