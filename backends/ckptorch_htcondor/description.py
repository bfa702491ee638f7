"""A job's submit description. Of the user's text only the directory and the name appear in it."""

import math

from ckptorch.errors import EXIT_UNFINISHED, InputError
from ckptorch.sdk.scheduler import Submission
from ckptorch_htcondor import terms
from ckptorch_htcondor.options import HtcondorOptions

_EXCEEDED_DURATION = 47

# They would undo how the job is started, saved or requeued.
_RESERVED = {
    "allowed_execute_duration": "Set walltime",
    "transfer_input_files": "Set htcondor.inputs",
    "transfer_output_files": "Set htcondor.outputs",
    "should_transfer_files": "Set htcondor.transfer",
    "max_retries": "Set limits.retries",
    "initialdir": "Set workdir",
    "initial_dir": "Set workdir",
    **dict.fromkeys(("executable", "arguments", "shell", "input"), "Set command"),
    **dict.fromkeys(("output", "error"), "`ckptorch logs` shows the job's output, so remove it"),
    **dict.fromkeys(
        (
            "queue", "transfer_executable", "when_to_transfer_output", "want_io_proxy", "kill_sig",
            "remove_kill_sig", "hold_kill_sig", "on_exit_remove", "on_exit_hold", "retry_until",
            "success_exit_code", "checkpoint_exit_code", "transfer_checkpoint_files",
        ),
        "Remove it",
    ),
}  # fmt: skip
_JOINED_BY = {"requirements": "&&", "periodic_release": "||"}


def submit_commands(submission: Submission, *, transfer: bool) -> dict[str, str]:
    spec = submission.spec
    if transfer and (spec.workers or spec.sweep or spec.clonable):
        raise InputError(
            "Workers, a sweep's controller and cloned trials need a shared file system. "
            "Set `htcondor.transfer: false`."
        )
    commands = {
        "executable": "/bin/sh",
        "arguments": terms.SCRIPT,
        "transfer_executable": "false",
        "initialdir": _literal(str(submission.directory / terms.FOLDER)),
        "error": terms.START_LOG,
        "MY.JobBatchName": _literal(terms.quote(spec.name)),
        "want_io_proxy": "true",
        "kill_sig": terms.EVICTION.name,
        **_files(transfer),
        **_resources(submission),
        **_placement(submission),
        **_requeueing(submission),
    }
    for name, value in HtcondorOptions.of(spec).options.items():
        key = name.lower()
        if key in _RESERVED:
            raise InputError(f"htcondor.options: ckptorch decides {name}. {_RESERVED[key]}.")
        if key in _JOINED_BY:
            value = f"({commands[key]}) {_JOINED_BY[key]} ({value})"
        commands[key if key in commands else name] = value
    return commands


def _files(transfer: bool) -> dict[str, str]:
    if not transfer:
        return {"should_transfer_files": "NO"}
    return {
        "should_transfer_files": "YES",
        "transfer_input_files": f"{terms.SCRIPT}, {terms.ORDER}, {terms.RUNTIME}, {terms.INPUTS}",
        # The job sends its own, so none can be missing and put it on hold.
        "transfer_output_files": '""',
    }


def _resources(submission: Submission) -> dict[str, str]:
    wanted = submission.spec.node_resources
    amounts = {
        "request_cpus": wanted.cpus,
        "request_memory": (wanted.memory_bytes or 0) / 2**20,
        "request_gpus": wanted.gpus,
        "allowed_execute_duration": submission.spec.walltime_s,
    }
    return {name: str(math.ceil(amount)) for name, amount in amounts.items() if amount}


def _placement(submission: Submission) -> dict[str, str]:
    names = ("TARGET.Machine", 'split(TARGET.Machine, ".")[0]')
    return {
        f"MY.{terms.AVOIDED}": _literal(terms.quote(",".join(submission.avoid_hosts))),
        "requirements": " && ".join(
            f"!stringListIMember({name}, MY.{terms.AVOIDED})" for name in names
        ),
        # A node on which ckptorch does not even start cannot add itself to that list.
        "rank": (
            f"ifThenElse(MY.ExitCode =?= {terms.EXIT_UNFIT} "
            "&& splitSlotName(MY.LastRemoteHost)[1] =?= TARGET.Machine, 0, 1)"
        ),
    }


def _requeueing(submission: Submission) -> dict[str, str]:
    limits = submission.spec.limits
    exited = "ExitBySignal =?= false"
    return {
        "on_exit_remove": f"{exited} && ExitCode =?= 0",
        "on_exit_hold": (
            f"({exited} && ExitCode =!= 0 && ExitCode =!= {EXIT_UNFINISHED}) "
            f"|| (ExitBySignal =?= true && NumJobStarts > {limits.allocations})"
        ),
        "on_exit_hold_reason": '"ckptorch failed on the execute node"',
        "on_exit_hold_subcode": "ExitCode",
        "periodic_release": (
            f"HoldReasonCode =?= {_EXCEEDED_DURATION} || (HoldReasonCode =?= 3 "
            f"&& HoldReasonSubCode =?= {terms.EXIT_UNFIT} "
            f"&& NumHoldsByReason.JobPolicy <= {limits.retries})"
        ),
    }


def _literal(text: str) -> str:
    # HTCondor expands `$$(...)` when the job is matched, and has no way to escape it.
    if "$$" in text or "\n" in text:
        raise InputError(
            f"HTCondor cannot take a line break or `$$` in {text}. Rename it, or set CKPTORCH_HOME."
        )
    return text.replace("$", "$(DOLLAR)")
