"""Times `ckptorch --help`, and `ckptorch status` over many jobs with long journals.

    python benchmarks/cli_speed.py [JOBS] [ALLOCATIONS]

The jobs are made up and none is run. Half are complete; about the others, the local scheduler is
asked. Their files are on a local disk and in the page cache, which a file server will not match.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from ckptorch.record.events import Ended
from support.journals import long_past, make_job

CKPTORCH = Path(sys.executable).with_name("ckptorch")


def measure(label: str, *arguments: str, runs: int = 9) -> None:
    walls, before = [], resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in range(runs):
        began = time.perf_counter()
        subprocess.run([CKPTORCH, *arguments], stdout=subprocess.DEVNULL, check=True)
        walls.append(time.perf_counter() - began)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = (sum(after[:2]) - sum(before[:2])) / runs
    print(f"{label:<26} median {statistics.median(walls):.3f} s of {runs}, CPU {cpu_s:.3f} s")


def main(jobs: int = 1000, allocations: int = 50) -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["CKPTORCH_HOME"] = home
        for number in range(jobs):
            events = long_past(allocations, "local", f"{number}#elsewhere:0:0")
            if number % 2:
                events.append(Ended("completed", exit_code=0))
            # The last few come one by one, so that the digests lag as they do in real life.
            split = len(events) - number % 8 - 1
            journal = make_job(Path(home, f"job{number}"), events[:split]).journal()
            for event in events[split:]:
                journal.record(event)
        size = Path(home, "job0", "journal.log").stat().st_size
        print(
            f"{jobs} jobs of {len(events)} events ({size >> 10} KiB); load {os.getloadavg()[0]:.1f}"
        )
        measure("--help", "--help")
        measure("status NAME", "status", "job0")
        measure("status", "status")
        measure("status --json", "status", "--json")
        for digest in Path(home).glob("*/journal.digest"):
            digest.unlink()
        measure("status, after an upgrade", "status", runs=1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
