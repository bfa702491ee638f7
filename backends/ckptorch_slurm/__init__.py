"""The `slurm` scheduler: a batch job that requeues itself until the command ends."""

import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence

from ckptorch import sdk
from ckptorch.sdk import MARK, Array, Held, QueueState, Submission, batch, shown_id
from ckptorch_slurm import controller, sbatch, site
from ckptorch_slurm.allocation import SlurmAllocation
from ckptorch_slurm.bindings import CONFIG_FILES
from ckptorch_slurm.options import SlurmOptions

_PATIENCE_S = 60.0
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")

# A job that waits for one of these reasons waits for ever. A hold by a person is theirs to lift.
_NEVER_STARTS = {
    r"launch.failed.requeued.held|JobHoldMaxRequeue": "`ckptorch resume` tries again.",
    r"PartitionTimeLimit|\w+MaxWallDurationPerJobLimit": "Lower walltime, and submit it again.",
    r"DependencyNeverSatisfied": "Change slurm.options, and submit it again.",
}

_ADVICE = {
    "time limit|time-min": "Lower walltime: `sinfo` shows each partition's limit.",
    "partition": "`sinfo` lists the partitions for slurm.partition.",
    "array": "Task numbers must be below MaxArraySize in `scontrol show config`.",
    "account|qos": "Check slurm.account and slurm.qos.",
    "memory|processor|cpu|gres|node configuration": "Ask for less in `resources`.",
}


class SlurmScheduler:
    priority = 20
    options = SlurmOptions
    spans_nodes = True

    def unavailable(self) -> str | None:
        if not (program := shutil.which("sbatch")):
            return "sbatch is not on PATH."
        if config := os.environ.get("SLURM_CONF"):
            return None if os.path.isfile(config) else f"SLURM_CONF names no file: {config}."
        # A laptop may have a distribution's client package, and no cluster. A site's own build
        # keeps its configuration elsewhere.
        is_packaged = os.path.realpath(program) == "/usr/bin/sbatch"
        has_config = os.environ.get("SLURM_CONF_SERVER") or any(map(os.path.exists, CONFIG_FILES))
        if is_packaged and not has_config:
            return "there is no slurm.conf. Set SLURM_CONF or SLURM_CONF_SERVER."
        return None

    def diagnose(self) -> list[sdk.Finding]:
        return list(site.diagnose())

    def describe(self, submission: Submission) -> str:
        return sbatch.for_job(submission).text

    def describe_array(self, first: Submission, array: Array) -> str:
        return sbatch.for_array(first, array).text

    def submit(self, submission: Submission) -> str:
        return _submit(submission, sbatch.for_job(submission))

    def submit_array(self, tasks: Sequence[Submission], array: Array) -> list[str]:
        marked_id = _submit(tasks[0], sbatch.for_array(tasks[0], array))
        some_task, separator, mark = marked_id.partition(MARK)
        return [f"{some_task.partition('_')[0]}_{task}{separator}{mark}" for task in array.tasks]

    def query(self, ids: Collection[str]) -> Mapping[str, QueueState]:
        records = controller.find({shown_id(each) for each in ids}) if ids else {}
        states: dict[str, QueueState] = {}
        for each in ids:
            record = records.get(shown_id(each))
            if not record or each not in (record.id, record.marked_id):
                continue
            if record.state == "CANCELLED":
                states[each] = "cancelled"
            elif not record.is_over:
                states[each] = _waiting(record) if record.state in _WAITING else "running"
        return states

    def cancel(self, scheduler_id: str) -> None:
        # By now its id may be that of another job.
        if self.query([scheduler_id]).get(scheduler_id) not in (None, "cancelled"):
            controller.cancel(shown_id(scheduler_id))

    def enclosing_allocation(self, spec: sdk.JobSpec) -> sdk.Allocation | None:
        return SlurmAllocation() if os.environ.get("SLURM_JOB_ID", "").isdigit() else None


def _waiting(record: controller.Record) -> QueueState:
    # Of several partitions, the reason is that of whichever was tried last.
    if not ("," in record.partition and record.reason.endswith("Limit")):
        for reason, advice in _NEVER_STARTS.items():
            if re.fullmatch(reason, record.reason):
                return Held(f"SLURM will not start it: {record.reason}. {advice}")
    return "queued"


def _submit(submission: Submission, script: sbatch.Script) -> str:
    with batch.explaining_refusal("SLURM", _ADVICE):
        return sbatch.submit(submission, script, _PATIENCE_S)
