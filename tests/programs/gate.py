"""Lets a test decide how far a program gets: step N waits until the file `gate` holds over N."""

import time
from pathlib import Path

GATE = Path("gate").absolute()


def wait_for_step(step):
    while int(GATE.read_text() or 0) <= step:
        time.sleep(0.02)
