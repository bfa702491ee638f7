"""Queues, finds and removes HTCondor jobs. A job's id is CLUSTER.PROC, as `condor_q` shows it."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.util import find_spec

from ckptorch.base import durable
from ckptorch.errors import InputError, SchedulerError
from ckptorch.sdk.scheduler import Allocation, Finding, QueueState, Submission
from ckptorch.spec.model import JobSpec
from ckptorch_htcondor import pool, script, terms
from ckptorch_htcondor.allocation import enclosing_allocation
from ckptorch_htcondor.description import submit_commands
from ckptorch_htcondor.options import HtcondorOptions

_CONFIGS = (
    "/etc/condor/condor_config",
    "/usr/local/etc/condor_config",
    "~condor/condor_config",
    "~/.condor/condor_config",
)
_NOT_AS_ROOT = "HTCondor takes no jobs from root. Submit as an ordinary user."


class HtcondorScheduler:
    priority = 10
    options = HtcondorOptions

    def unavailable(self) -> str | None:
        chosen = os.environ.get("CONDOR_CONFIG")
        configs = [chosen] if chosen else map(os.path.expanduser, _CONFIGS)
        if chosen != "ONLY_ENV" and not any(map(os.path.isfile, configs)):
            return "HTCondor is not configured on this host. Go to an access point of the pool."
        if not find_spec("htcondor2"):
            return "its Python bindings are missing. Run: pip install 'ckptorch[htcondor]'"
        return None

    def diagnose(self) -> list[Finding]:
        if os.geteuid() == 0:
            return [Finding(False, _NOT_AS_ROOT)]
        try:
            queue = Finding(True, f"the queue of HTCondor {pool.queue_version()} takes your jobs")
        except SchedulerError as error:
            return [Finding(False, str(error), "See whether `condor_q` works on this host.")]
        try:
            machines = pool.machines()
        except SchedulerError as error:
            return [queue, Finding(False, str(error), "See whether `condor_status` works.")]
        sharing = sum(machines.values())
        summary = f"{sharing} of {len(machines)} machines share this host's file system"
        advice = "Jobs transfer their files. List what each one reads in htcondor.inputs."
        return [queue, Finding(True, summary, None if sharing else advice)]

    def describe(self, submission: Submission) -> str:
        transfer = _transfers(submission.spec)
        commands = submit_commands(submission, transfer=transfer)
        start = _script(submission, transfer, {})
        return "".join(
            [
                *(f"{name} = {value}\n" for name, value in commands.items()),
                f"queue\n\n# {terms.SCRIPT}{'' if transfer else ', less your environment'}:\n",
                *(f"#   {line}\n" for line in start.splitlines()),
            ]
        )

    def submit(self, submission: Submission) -> str:
        if os.geteuid() == 0:
            raise InputError(_NOT_AS_ROOT)
        transfer = _transfers(submission.spec)
        commands = submit_commands(submission, transfer=transfer)
        folder = submission.directory / terms.FOLDER
        folder.mkdir(mode=0o700, exist_ok=True)
        if transfer:
            from ckptorch_htcondor.transfer.order import prepare

            prepare(submission)
        start = _script(submission, transfer, os.environ)
        durable.write_atomically(folder / terms.SCRIPT, os.fsencode(start))
        durable.write_atomically(folder / terms.START_LOG, b"")
        return pool.submit(commands)

    def query(self, ids: Collection[str]) -> Mapping[str, QueueState]:
        return pool.states(ids)

    def cancel(self, scheduler_id: str) -> None:
        pool.remove(scheduler_id)

    def enclosing_allocation(self, spec: JobSpec) -> Allocation | None:
        return enclosing_allocation()


def _transfers(spec: JobSpec) -> bool:
    options = HtcondorOptions.of(spec)
    if options.transfer != "auto":
        return options.transfer
    if not options.inputs and not options.outputs:
        with suppress(SchedulerError):
            return not any(pool.machines().values())
    return True


def _script(submission: Submission, transfer: bool, environment: Mapping[str, str]) -> str:
    if transfer:
        return script.for_transfer(submission)
    return script.for_shared_files(submission, environment)
