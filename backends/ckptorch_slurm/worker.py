"""The process in which pyslurm runs: a request in its argument, a reply on its last line."""

import importlib
import json
import sys
from typing import Any

_INVALID_JOB_ID = 2017
_SETTINGS = {
    "TimeLimit": "time_limit",
    "TimeMin": "time_limit_min",
    "ExcNodeList": "excluded_nodes",
    "Requeue": "is_requeueable",
}


def _find(pyslurm: Any, ids: list[int]) -> list[dict[str, object]]:
    records = []
    for job_id in ids:
        try:
            job = pyslurm.Job.load(job_id)
        except pyslurm.RPCError as error:
            if error.errno == _INVALID_JOB_ID:
                continue
            raise
        records.append(
            {
                "id": f"{job.array_id}_{job.array_task_id}" if job.array_id else str(job.id),
                "state": job.state,
                "reason": job.state_reason or "None",
                "started": job.start_time,
                "ends": job.end_time,
                "preempted": job.preempt_time,
                "restarts": job.requeue_count,
                "may_requeue": job.is_requeueable,
                "is_batch": job.is_batch_job,
                "partition": job.partition or "",
                "qos": job.qos or "",
                "command": job.command or "",
            }
        )
    return records


def _cancel(pyslurm: Any, ids: list[int]) -> None:
    pyslurm.Job(*ids).cancel()


def _requeue(pyslurm: Any, ids: list[int], only_if_running: bool) -> None:
    if only_if_running:  # Only the older interface can say so.
        pyslurm.slurm_requeue(*ids, pyslurm.JOB_RUNNING)
    else:
        pyslurm.Job(*ids).requeue()


def _update(pyslurm: Any, ids: list[int], settings: dict[str, object]) -> None:
    changes = {_SETTINGS[name]: value for name, value in settings.items()}
    pyslurm.Job(*ids).modify(pyslurm.JobSubmitDescription(**changes))


def main() -> None:
    operations: dict[str, Any] = {
        "find": _find,
        "cancel": _cancel,
        "requeue": _requeue,
        "update": _update,
    }
    name, *arguments = json.loads(sys.argv[1])
    pyslurm = importlib.import_module("pyslurm")
    try:
        reply = {"result": operations[name](pyslurm, *arguments)}
    except Exception as error:
        reply = {"error": repr(error)}
    print(f"\n{json.dumps(reply)}")
