"""Uses what the preloaded libraries look after: semaphores, shared memory and child processes.

pool.py STEPS takes one step whenever the file `gate` allows it.
"""

import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    total = multiprocessing.Value("q", 0)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for step in range(int(sys.argv[1])):
            child = subprocess.Popen(["sh", "-c", f"exit {step + 3}"])  # It ends during the wait.
            while int(Path("gate").read_text()) <= step:
                time.sleep(0.02)
            with total.get_lock():
                total.value += sum(pool.map(abs, range(10 * step))) + child.wait()
            print("step", step, total.value, flush=True)
