"""Runs its arguments as Python code, one for each gated step. Under `signal` it saves itself."""

import os
import signal
import sys
import time
from pathlib import Path

from gate import GATE

folder = os.environ.get("CKPTORCH_STATE_DIR")
state, asked, names = Path(folder, "step") if folder else None, [], {"os": os, "Path": Path}
if state:
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
for step in range(int(state.read_text()) if state and state.exists() else 0, len(sys.argv)):
    while int(GATE.read_text()) <= step:
        if asked:
            state.write_text(str(step))
            sys.exit(75)
        time.sleep(0.02)
    for code in sys.argv[step + 1 : step + 2]:
        exec(code, names)
        print("step", step, flush=True)
