"""Counts primes, a block at a time. All its progress is in memory: it never saves anything."""

import math
import sys
import time

BLOCK = 10_000

blocks = int(sys.argv[1])
found = 0
for block in range(blocks):
    for number in range(max(2, block * BLOCK), (block + 1) * BLOCK):
        found += all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
    print(f"{found} primes below {(block + 1) * BLOCK}", flush=True)
    time.sleep(0.5)  # so that the demo takes about as long on any machine
