"""A user's own batch script, in which `ckptorch run` is one line among others."""

import atexit
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from ckptorch.errors import SchedulerError
from ckptorch.sdk.scheduler import Submission
from ckptorch_slurm import controller, sbatch

_LONGEST_HALT_S = 60.0

# What may have been on sbatch's command line, as far as a job can find out.
_OPTIONS = {
    "SLURM_JOB_NAME": "--job-name",
    "SLURM_JOB_PARTITION": "--partition",
    "SLURM_JOB_ACCOUNT": "--account",
    "SLURM_JOB_QOS": "--qos",
    "SLURM_NTASKS": "--ntasks",
    "SLURM_CPUS_PER_TASK": "--cpus-per-task",
    "SLURM_MEM_PER_NODE": "--mem",
    "SLURM_MEM_PER_CPU": "--mem-per-cpu",
    "SLURM_GPUS": "--gpus",
}


def inherited_options(env: Mapping[str, str]) -> list[str]:
    return [f"{option}={env[name]}" for name, option in _OPTIONS.items() if env.get(name)]


class OwnScript:
    def __init__(self, shell: psutil.Process) -> None:
        self._shell = shell

    @classmethod
    def around_this_process(cls) -> "OwnScript | None":
        """None also if the script has replaced itself with this process."""
        with suppress(psutil.Error):
            for parent in reversed(psutil.Process().parents()):
                with suppress(psutil.Error):
                    if any(map(_is_spooled_script, parent.cmdline()[:3])):
                        return cls(parent)
        return None

    def submit_again(self, submission: Submission, options: list[str], patience_s: float) -> str:
        try:
            env, argv = self._shell.environ(), self._shell.cmdline()
            position = next(i for i, word in enumerate(argv) if _is_spooled_script(word))
            text = Path(argv[position]).read_bytes()
        except (psutil.Error, OSError, StopIteration) as error:
            raise SchedulerError("its batch script is gone, so submit that again.") from error
        return sbatch.submit(
            submission,
            text,
            [*inherited_options(env), *options],
            patience_s=patience_s,
            arguments=argv[position + 1 :],
            env=env,
            cwd=env.get("SLURM_SUBMIT_DIR"),
        )

    def halt_at_exit(self, cancel: str | None = None) -> None:
        """Keep the script's next lines from running on unfinished work, until SLURM ends it."""
        atexit.register(self._halt, cancel)

    def _halt(self, cancel: str | None) -> None:
        # SLURM signals children first. Had this process died of it, the shell would go on.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        parent, give_up = os.getppid(), time.monotonic() + _LONGEST_HALT_S
        with suppress(SchedulerError):
            if cancel:
                controller.cancel(cancel)
            while os.getppid() == parent and time.monotonic() < give_up:
                time.sleep(0.1)


def _is_spooled_script(word: str) -> bool:
    return word.endswith("/slurm_script")
