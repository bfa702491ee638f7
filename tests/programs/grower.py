"""Grows its heap at every step, and ends with status 7. Takes a step whenever `gate` allows it."""

import hashlib
import sys

from gate import wait_for_step

kept = []
digest = hashlib.sha256()
for step in range(int(sys.argv[1])):
    wait_for_step(step)
    # Too large for Python's own pools and too small for mmap, so these move the heap's end.
    kept += [bytes([step % 256, block % 256]) * 500 for block in range(100)]
    for block in kept[::37]:
        digest.update(block)
    print(step, digest.hexdigest(), flush=True)
sys.exit(7)
