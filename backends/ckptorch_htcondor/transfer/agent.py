"""The top process on the node, given a TICKET: runs one allocation on a copy of the job."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath

from ckptorch.base import durable
from ckptorch.base.durable import open_private
from ckptorch.base.processes import describe_status, log_tail, python_command
from ckptorch.errors import EXIT_FAILURE, EXIT_UNFINISHED, CkptorchError, UnfitNodeError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.lease import LeaseLostError
from ckptorch_htcondor import terms
from ckptorch_htcondor.chirp import Chirp
from ckptorch_htcondor.options import HtcondorOptions
from ckptorch_htcondor.transfer.lease import RemoteLease
from ckptorch_htcondor.transfer.mirror import Mirror
from ckptorch_htcondor.transfer.order import read_order
from ckptorch_htcondor.transfer.workdir import Workdir, placed

_TICK_S = 1.0
_LONGEST_OUTAGE_S = 40 * 60  # HTCondor's own patience with a submit host that is down.


class Agent:
    def __init__(self, sandbox: Path, ticket: str) -> None:
        self._sandbox = sandbox
        self._ticket = ticket
        self._order = read_order(sandbox)
        self._chirp = Chirp()
        self._directory = sandbox / "jobs" / PurePath(self._order.directory).name
        self._directory.mkdir(mode=0o700, parents=True)
        self._mirror = Mirror(self._chirp, self._order, self._directory)
        self._lease = RemoteLease(self._chirp, PurePath(self._order.directory))
        self._slowest_s = 0.0

    def run(self) -> int:
        try:
            if not self._lease.take(
                lambda: self._mirror.pull_journal().state.ticket == self._ticket
            ):
                return 0
        except OSError as error:
            _complain(
                f"cannot reach the job's directory over Chirp: {error}. The pool must allow "
                "ENABLE_CHIRP_IO, and LIMIT_DIRECTORY_ACCESS must include that directory."
            )
            return terms.EXIT_UNFIT
        try:
            self._timed(self._mirror.pull)
            job = JobDirectory(self._directory)
            with placed(job, self._sandbox) as workdir:
                status = self._carry(job)
                self._finish(job, workdir)
        except (LeaseLostError, ConnectionError) as error:
            _complain(str(error))
            return EXIT_UNFINISHED  # The next allocation finds out whether it is still wanted.
        finally:
            self._lease.release()
        if status > 0 and status != EXIT_UNFINISHED:
            raise CkptorchError(f"its supervisor {describe_status(status)}: {log_tail(job.log, 1)}")
        return EXIT_UNFINISHED if status else 0

    def _carry(self, job: JobDirectory) -> int:
        self._mirror.pull_requests()
        with open(job.log, "ab", opener=open_private) as log:
            command = python_command("ckptorch.allocate", job.path, "htcondor", self._ticket)
            supervisor = subprocess.Popen(command, stdout=log, stderr=log)
        _on_signals(supervisor.send_signal)
        trouble = None
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return supervisor.wait(_TICK_S)
                try:
                    self._lease.check()
                    self._mirror.pull_requests()
                    self._timed(self._mirror.push)
                except OSError as error:
                    # The job is worth more running. The last push decides whether this matters.
                    if str(error) != trouble:
                        _complain(trouble := str(error))
        finally:
            supervisor.kill()
            supervisor.wait()

    def _finish(self, job: JobDirectory, workdir: Workdir) -> None:
        journal, outputs = job.journal(), []
        if journal.state.exit_code is not None:
            outputs = workdir.outputs(HtcondorOptions.of(job.spec).outputs, journal.warn)
        end = time.monotonic() + _LONGEST_OUTAGE_S
        while True:
            try:
                self._lease.check()
                workdir.send(self._chirp, outputs, PurePath(self._order.workdir))
                return self._mirror.push(last=True)
            except ConnectionError:
                if time.monotonic() > end:
                    raise CkptorchError("the submit host does not take the job's files.") from None
                time.sleep(_TICK_S)
            except OSError as error:
                raise CkptorchError(f"cannot send the job's files back: {error}") from error

    def _timed(self, transfer: Callable[[], None]) -> None:
        """Tells the supervisor how much earlier to stop, for its last checkpoint to get home."""
        began = time.monotonic()
        transfer()
        if (seconds := time.monotonic() - began) > self._slowest_s:
            self._slowest_s = seconds
            durable.write_atomically(self._sandbox / terms.UPLOAD_COST, b"%f" % (1.5 * seconds))


def _on_signals(action: Callable[[int], None]) -> None:
    for number in (terms.EVICTION, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: action(number))


def _complain(message: str) -> None:
    print(f"On {os.uname().nodename}: {message}", file=sys.stderr, flush=True)


def main() -> None:
    _on_signals(lambda _: sys.exit(EXIT_UNFINISHED))  # Until there is a job to save.
    try:
        sys.exit(Agent(Path.cwd(), sys.argv[1]).run())
    except (CkptorchError, OSError, subprocess.CalledProcessError) as error:
        _complain(str(error))
        sys.exit(terms.EXIT_UNFIT if isinstance(error, UnfitNodeError) else EXIT_FAILURE)
