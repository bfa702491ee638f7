"""Runs beside a workload, inside the job, and notes in `gaps` from when to when it was frozen."""

import time

last = time.time()
while True:
    time.sleep(0.002)
    if (now := time.time()) - last > 0.02:
        with open("gaps", "a") as gaps:
            print(last, now, file=gaps)
    last = time.time()
