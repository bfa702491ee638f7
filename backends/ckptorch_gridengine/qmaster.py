"""Runs Grid Engine's commands, and reads the queue."""

import os
import pwd
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ckptorch.sdk import SchedulerError, batch

_TRANSIENT = "commlib error|unable to (send|contact)|failed receiving gdi"


def tool_directory() -> Path | None:
    """SLURM and PBS have a qsub and a qstat too, so use only those that lie beside qconf."""
    found = shutil.which("qconf") or shutil.which("qconf", path=os.getenv("SGE_BINARY_PATH", ""))
    return Path(found).parent if found else None


def run(tool: str, *arguments: str) -> str:
    if not (directory := tool_directory()):
        raise SchedulerError("Grid Engine's commands are not on PATH.")
    return batch.run_tool(str(directory / tool), *arguments, transient=_TRANSIENT)


def qstat(*arguments: str) -> Element:
    try:
        return ElementTree.fromstring(run("qstat", "-xml", *arguments))
    except ElementTree.ParseError as error:
        raise SchedulerError(f"qstat's reply is not XML: {error}.", transient=True) from error


def own_jobs() -> dict[str, Element]:
    """This user's jobs by their ids, which are `JOB`, or `JOB.TASK` in an array."""
    jobs = {}
    # Without -s and -u, defaults in the user's .sge_qstat could hide jobs.
    for job in qstat("-r", "-s", "prs", "-u", pwd.getpwuid(os.getuid()).pw_name).iter("job_list"):
        number = job.findtext("JB_job_number", "")
        ranges = re.findall(r"(\d+)(?:-(\d+):(\d+))?", job.findtext("tasks", ""))
        for first, last, step in ranges:
            for task in range(int(first), int(last or first) + 1, int(step or 1)):
                jobs[f"{number}.{task}"] = job
        if not ranges:
            jobs[number] = job
    return jobs


def has_queue(*conditions: str) -> bool:
    """Whether any queue, however busy, meets these options of qselect."""
    try:
        return bool(run("qselect", *conditions))
    except SchedulerError as error:
        if error.transient:
            raise
        return False
