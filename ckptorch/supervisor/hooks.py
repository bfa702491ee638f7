"""Runs the user's hooks. Whatever one does, the job goes on as if it had none."""

import os
import signal
import subprocess
import threading
from contextlib import suppress

from ckptorch.base.processes import describe_status
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import log
from ckptorch.record.state import State
from ckptorch.runtime.environment import shell

TIME_LIMIT_S = 60.0

_KIND_OF_PHASE = {"queued": "requeue", "completed": "completed", "failed": "failed"}


class CheckpointHook:
    """Runs beside the job. While one is still running, further checkpoints start none."""

    def __init__(self, job: JobDirectory) -> None:
        self._job = job
        self._thread: threading.Thread | None = None

    def start(self, state: State) -> None:
        if self._job.spec.hooks.checkpoint and not (self._thread and self._thread.is_alive()):
            variables = _variables(self._job, "checkpoint", state)
            # Not a daemon: the process waits for it, once the job is saved and requeued.
            self._thread = threading.Thread(target=_run, args=(self._job, "checkpoint", variables))
            self._thread.start()


def after_allocation(job: JobDirectory, state: State) -> None:
    """Call this last, without the lease, so that the hook may itself resume or remove the job."""
    if kind := _KIND_OF_PHASE.get(state.phase):
        _run(job, kind, _variables(job, kind, state))


def _variables(job: JobDirectory, kind: str, state: State) -> dict[str, str]:
    return {
        **os.environ,
        **job.spec.env,
        "CKPTORCH_EVENT": kind,
        "CKPTORCH_JOB": job.name,
        "CKPTORCH_JOB_DIR": str(job.path),
        "CKPTORCH_CHECKPOINT": str(max(state.good(), default="")),
        "CKPTORCH_EXIT_CODE": "" if state.exit_code is None else str(state.exit_code),
        "CKPTORCH_REASON": state.reason or "",
    }


def _run(job: JobDirectory, kind: str, variables: dict[str, str]) -> None:
    if not (lines := getattr(job.spec.hooks, kind)):
        return
    try:
        with (job.path / "hooks.log").open("ab") as output:
            process = subprocess.Popen(
                # SLURM sends TERM to everything as soon as a job has requeued itself.
                [shell(), "-c", f"trap '' TERM\n{lines}"],
                env=variables,
                cwd=job.spec.workdir,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        log.warning("the %s hook could not start: %s", kind, error)
        return
    try:
        process.wait(TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.warning("the %s hook was killed after %.0f s", kind, TIME_LIMIT_S)
    else:
        if process.returncode:
            log.warning("the %s hook %s; see hooks.log", kind, describe_status(process.returncode))
