"""Runs SLURM's command-line tools, and tells passing failures from lasting ones."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ckptorch.base.processes import describe_status
from ckptorch.errors import SchedulerError

# The tools give up on a silent controller by themselves, after about 20 s by default.
TIMEOUT_S = 60.0
CONFIG_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")

_TRANSIENT = re.compile(
    r"unable to contact slurm controller|timed out|connection (refused|reset|failure)|zero bytes"
    r"|temporarily (un|dis)a|standby mode|communication|unexpected (message|missing socket)"
    r"|transport endpoint|try again",
    re.IGNORECASE,
)
# A user's defaults for these tools would filter or reformat their replies.
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_", "SACCTMGR_")
# When a job ends, SLURM signals all its processes, those that are just arranging its future too.
_DEFERRED = (signal.SIGTERM, signal.SIGUSR1)


def run(
    *argv: str,
    timeout_s: float = TIMEOUT_S,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> str:
    """The tool's output. Raises `SchedulerError` with its complaint."""
    tool = Path(argv[0]).name
    if env is None:
        env = {name: text for name, text in os.environ.items() if not name.startswith(_PREFERENCES)}
        env["SLURM_TIME_FORMAT"] = "%s"
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFERRED)
    try:
        reply = subprocess.run(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        message = f"{tool} got no answer within {timeout_s:.0f} s."
        raise SchedulerError(message, transient=True) from None
    except OSError as error:
        raise SchedulerError(f"{tool} cannot be run: {error.strerror}.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if reply.returncode:
        complaint = _complaint(tool, os.fsdecode(reply.stderr or reply.stdout))
        raise SchedulerError(
            f"{tool}: {complaint or describe_status(reply.returncode)}.",
            transient=reply.returncode < 0 or bool(_TRANSIENT.search(complaint)),
        )
    return os.fsdecode(reply.stdout)


def _complaint(tool: str, output: str) -> str:
    lines = (re.sub(rf"^({tool}: )?(error: )?", "", line) for line in output.splitlines())
    return "; ".join(dict.fromkeys(line.strip(" .") for line in lines if line.strip(" .")))
