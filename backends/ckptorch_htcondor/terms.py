"""What the submit host and the execute node agree on."""

import signal

FOLDER = "htcondor"
"""In the job's directory: all that is handed to HTCondor."""
SCRIPT = "start.sh"
START_LOG = "start.log"
RUNTIME = "runtime.tar.gz"
INPUTS = "inputs.tar"
ORDER = "order.json"

EVICTION = signal.SIGUSR2
"""Not TERM, so that HTCondor's request to leave differs from a person's `kill`."""

EXIT_UNFIT = 69
"""This node cannot run ckptorch itself, though another might."""

AVOIDED = "CkptorchAvoidHosts"
"""The attribute of the job's ad that lists machines, with commas."""

START_VARIABLE = "CKPTORCH_HTCONDOR_START"
"""The pid of the job's top process, and when it began."""

UPLOAD_COST = ".ckptorch-upload-seconds"
"""In the sandbox: how long a checkpoint may take to reach the submit host."""


def quote(text: str) -> str:
    """As a ClassAd string."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
