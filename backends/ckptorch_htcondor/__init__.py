"""The `htcondor` scheduler. A job's id is CLUSTER.PROC, as `condor_q` shows it."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.util import find_spec

from ckptorch import sdk
from ckptorch.sdk import Finding, InputError, JobSpec, SchedulerError, Submission, write_atomically
from ckptorch.sdk.transfer import PackedSubmission, RemoteFiles, Transfer
from ckptorch_htcondor import pool, submit_file
from ckptorch_htcondor.allocation import enclosing_allocation
from ckptorch_htcondor.chirp import Chirp
from ckptorch_htcondor.submit_file import HtcondorOptions, start_script, submit_commands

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
        note = "" if isinstance(submission, PackedSubmission) else ", less your environment"
        return "".join(
            [
                *(f"{name} = {value}\n" for name, value in submit_commands(submission).items()),
                f"queue\n\n# {submit_file.SCRIPT}{note}:\n",
                *(f"#   {line}\n" for line in start_script(submission, {}).splitlines()),
            ]
        )

    def submit(self, submission: Submission) -> str:
        if os.geteuid() == 0:
            raise InputError(_NOT_AS_ROOT)
        commands, script = submit_commands(submission), start_script(submission, os.environ)
        folder = submission.directory / submit_file.FOLDER
        folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(folder / submit_file.SCRIPT, os.fsencode(script))
        write_atomically(folder / submit_file.START_LOG, b"")
        return pool.submit(commands, submission.ticket)

    def query(self, ids: Collection[str]) -> Mapping[str, sdk.QueueState]:
        return pool.states(ids)

    def cancel(self, scheduler_id: str) -> None:
        pool.remove(scheduler_id)

    def enclosing_allocation(self, spec: JobSpec) -> sdk.Allocation | None:
        return enclosing_allocation()

    def transfer(self, spec: JobSpec) -> Transfer | None:
        options = HtcondorOptions.of(spec)
        if options.transfer == "auto" and not options.inputs and not options.outputs:
            with suppress(SchedulerError):
                if any(pool.machines().values()):
                    return None
        return Transfer(options.inputs, options.outputs) if options.transfer else None

    def connect(self) -> RemoteFiles:
        return Chirp()
