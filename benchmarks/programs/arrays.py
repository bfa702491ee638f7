"""Holds random float32 and keeps a core busy:  arrays.py MEBIBYTES CHANGED_MEBIBYTES

When the file `turn` appears, it changes the next part of its memory and removes that file.
"""

import os
import sys
from itertools import count

import numpy as np

size, changed = (int(word) << 18 for word in sys.argv[1:])
random = np.random.default_rng(0)
data = random.random(size, dtype=np.float32)
for turn in count():
    while not os.path.exists("turn"):
        sum(range(10000))
    start = turn * changed % size
    random.random(out=data[start : start + changed], dtype=np.float32)
    os.unlink("turn")
