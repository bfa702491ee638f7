"""Knows no signal, and saves two files in place at each gated step.

While the file `hold` exists, it lingers with the second of them half written.
"""

import os
import sys
import time
from pathlib import Path

from gate import wait_for_step

first, second = (Path(os.environ["CKPTORCH_STATE_DIR"], name) for name in ("first", "second"))
done = int(first.read_text()) if first.exists() else 0
assert not done or second.read_text() == f"{done} whole", "torn state"
for step in range(done + 1, int(sys.argv[1]) + 1):
    wait_for_step(step - 1)
    print("step", step, flush=True)
    first.write_text(str(step))
    with second.open("w") as file:
        print(step, end="", file=file, flush=True)
        while os.path.exists("hold"):
            time.sleep(0.02)
        file.write(" whole")
