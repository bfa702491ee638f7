"""Writes to `rate` how much arithmetic it gets done in three seconds."""

import os
import time

time.sleep(1)
end, rounds = time.time() + 3, 0
while time.time() < end:
    sum(range(10000))
    rounds += 1
with open("draft", "w") as draft:
    print(rounds, file=draft)
os.rename("draft", "rate")
time.sleep(600)
