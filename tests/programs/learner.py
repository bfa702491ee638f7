"""Prints a loss at each step:  learner.py STEPS SECONDS_PER_STEP [STATUS]

The loss is the mean of the parameter `x` over the steps so far, which it rereads each time. It
keeps its own trace in a file, and under the engine `signal` it saves itself.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

steps, pause_s, status = int(sys.argv[1]), float(sys.argv[2]), int([*sys.argv, 0][3])
state = os.environ.get("CKPTORCH_STATE_DIR")
saved = Path(state, "history") if state else None
history = json.loads(saved.read_text()) if saved and saved.exists() else []
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
name = os.environ["CKPTORCH_TRIAL"]

while len(history) < steps:
    time.sleep(pause_s)
    history.append(json.loads(Path(os.environ["CKPTORCH_PARAMS"]).read_text())["x"])
    with open(f"{name}.trace", "a") as trace:
        print(len(history), history[-1], file=trace)
    print(f"step={len(history)} loss={sum(history) / len(history)}")
    if asked:
        saved.write_text(json.dumps(history))
        sys.exit(75)
Path(f"{name}.history").write_text(json.dumps(history))
sys.exit(status)
