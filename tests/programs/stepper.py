"""Takes gated steps, each of which adds a line to its output and to steps.txt.

Under the engine `signal` it saves itself. The options give it the habits of real programs.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from gate import GATE

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--status", type=int, default=0)
parser.add_argument("--saved-status", type=int, default=75)
parser.add_argument("--signals", default="USR1")
parser.add_argument("--state", default=os.environ.get("CKPTORCH_STATE_DIR"))
parser.add_argument("--quit-every", type=int, help="saves and exits unasked")
parser.add_argument("--refuse", type=int, help="fails to load the state of this step")
parser.add_argument("--wait-for", type=Path, help="installs its handler once this file exists")
parser.add_argument("--worker", action="store_true", help="forks one that any signal would kill")
parser.add_argument("--sigwait", action="store_true", help="waits for signals, with no handler")
options = parser.parse_args()
signals = [signal.Signals[f"SIG{name}"] for name in options.signals.split(",") if name]
state = Path(options.state, "step") if options.state else None
step, value = map(int, state.read_text().split()) if state and state.exists() else (0, 1)
if step == options.refuse:
    sys.exit("unreadable state")
while options.wait_for and not options.wait_for.exists():
    time.sleep(0.02)
asked, parent = [], os.getpid()


def note(number, _frame):
    if os.getpid() != parent:
        os._exit(1)
    asked.append(number)


def save_and_exit():
    if options.worker:
        assert os.waitpid(worker, os.WNOHANG) == (0, 0), "the worker was signalled"
    state.write_text(f"{step} {value}")
    sys.exit(options.saved_status)


if options.sigwait:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
elif state:
    for number in signals:
        signal.signal(number, note)
if options.worker and not (worker := os.fork()):
    os.close(1)
    time.sleep(3600)

while step < options.steps:
    while int(GATE.read_text()) <= step:
        if signal.sigtimedwait(signals, 0.02) if options.sigwait else time.sleep(0.02) or asked:
            save_and_exit()
    step, value = step + 1, value * 48271 % 2147483647
    with open("steps.txt", "a") as file:
        print(step, value, file=file)
    print(f"step {step}: {value}", flush=True)
    if options.quit_every and step % options.quit_every == 0:
        save_and_exit()
sys.exit(options.status)
