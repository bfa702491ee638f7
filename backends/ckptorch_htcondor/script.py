"""The shell script that HTCondor runs for each allocation."""

import os
import re
import shlex
import sys
from collections.abc import Mapping

from ckptorch.base.processes import python_command
from ckptorch.sdk.scheduler import Submission
from ckptorch_htcondor import terms

# HTCondor sets these for the slot, or they describe the submitter's own shell.
_NOT_EXPORTED = re.compile(
    rf"_CONDOR_.*|TMPDIR|TMP|TEMP|CUDA_VISIBLE_DEVICES|PWD|_|SHELLOPTS|BASHOPTS|P?E?[UP]ID"
    rf"|{terms.START_VARIABLE}"
)

# HTCondor gives a job no PATH, and its TMP and TEMP are gone by the time of a restore.
_PREAMBLE = f"""\
PATH=${{PATH:-/usr/local/bin:/usr/bin:/bin}}
export PATH {terms.START_VARIABLE}="$$ $(date +%s)"
unset TMP TEMP
"""

_FIND_PYTHON = """\
export HOME="$PWD" LANG="${{LANG:-C.UTF-8}}"
tar -xzf {runtime} && rm {runtime} || exit {unfit}
trouble="it is not on PATH"
for python in python{version} python3 {own_python}; do
  "$python" -c 'import sys; sys.exit(sys.version_info[:2] != {release})' 2>/dev/null || continue
  if trouble=$("$python" -m venv --without-pip runtime 2>&1 && {probe} 2>&1); then
    PATH="$PWD/runtime/criu:$PATH" exec {agent}
  fi
done
echo "$(uname -n) has no Python {version} that can run ckptorch: $(echo "$trouble" | tail -n 1)." \\
  "Submit from a Python that the nodes have, or choose nodes by htcondor.options.requirements." >&2
exit {unfit}
"""


def for_shared_files(submission: Submission, environment: Mapping[str, str]) -> str:
    """The environment travels here, and not by `getenv`: anybody can read a job's ad."""
    kept = {name: value for name, value in environment.items() if not _NOT_EXPORTED.fullmatch(name)}
    plain = [name for name in kept if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    exports = "".join(f"export {name}={shlex.quote(kept.pop(name))}\n" for name in plain)
    # What is left, such as bash's function `module`, has a name that no shell can assign to.
    prefix = ["/usr/bin/env", "--", *map("=".join, kept.items())] if kept else []
    command = shlex.join([*prefix, *submission.command])
    log = shlex.quote(str(submission.log))
    return (
        f"{_PREAMBLE}{exports}"
        f"[ -x {shlex.quote(submission.command[0])} ] || {{\n"
        '  echo "$(uname -n) cannot see the Python that ckptorch is installed in." \\\n'
        '    "Install it on the shared file system, or set htcondor.transfer: true." >&2\n'
        f"  exit {terms.EXIT_UNFIT}\n"
        "}\n"
        f"(umask 077 && : >>{log})\n"
        f"exec {command} >>{log} 2>&1\n"
    )


def for_transfer(submission: Submission) -> str:
    """A virtual environment, unlike PYTHONPATH, does not leak into the job's own Python."""
    python, agent = '"$PWD/runtime/bin/python"', "ckptorch_htcondor.transfer.agent"
    return _PREAMBLE + _FIND_PYTHON.format(
        runtime=terms.RUNTIME,
        unfit=terms.EXIT_UNFIT,
        version=f"{sys.version_info.major}.{sys.version_info.minor}",
        release=sys.version_info[:2],
        own_python=shlex.quote(os.path.realpath(sys.executable)),
        probe=f"{python} -c 'import ckptorch.allocate, {agent}'",
        agent=f"{python} {shlex.join(python_command(agent, submission.ticket)[1:])}",
    )
