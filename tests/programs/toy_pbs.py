"""Stands in for PBS's `qsub`, `qstat` and `qdel`. A job starts at once, as a background process.

Usage: toy_pbs.py SPOOL TOOL [ARGUMENTS]. The folder SPOOL keeps a file for each job.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

spool, tool, arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]


def live_jobs():
    jobs = {}
    for file in spool.glob("*.json"):
        job = json.loads(file.read_text())
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(job["pid"])
            if process.create_time() == job["started"] and process.status() != "zombie":
                jobs[file.stem] = job
    return jobs


if tool == "qsub":
    script, number = Path(arguments[0]), f"{os.getpid()}.toy"
    text = script.read_text()
    queue = match[1] if (match := re.search(r"^#PBS -q (.*)", text, re.MULTILINE)) else "short"
    if queue not in ("short", "long"):
        sys.exit("qsub: Unknown queue")
    env = os.environ | {"PBS_JOBID": number, "PBS_JOBNAME": script.name, "PBS_QUEUE": queue}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A daemon would not inherit the caller's mask.
    shell = psutil.Popen(["sh", "-c", text], env=env, start_new_session=True, **streams)
    job = {"Job_Name": script.name, "job_state": "R"}
    job |= {"pid": shell.pid, "started": shell.create_time()}
    (spool / number).write_text(json.dumps(job))
    (spool / number).rename(spool / f"{number}.json")
    print(number)
elif tool == "qstat":
    print(json.dumps({"Jobs": live_jobs()}))
elif job := live_jobs().get(arguments[0]):
    with suppress(ProcessLookupError):
        os.kill(job["pid"], signal.SIGTERM)
