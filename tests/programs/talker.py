"""Members that talk over TCP. The leader adds up what the ranks send at each gated step."""

import os
import socket
import sys
import time

from gate import wait_for_step

steps, size = int(sys.argv[1]), int(os.environ["WORLD_SIZE"])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def connect():
    while True:
        try:
            return socket.create_connection(address).makefile("rw", buffering=1)
        except ConnectionRefusedError:
            time.sleep(0.02)


if "RANK" in os.environ:
    leader, value = connect(), int(os.environ["RANK"]) + 1
    print("loaded", flush=True)
    for step in range(steps):
        wait_for_step(step)
        print(value, file=leader, flush=True)
        value += int(leader.readline())
        print("step", step + 1, value, flush=True)
else:
    server = socket.create_server(address)
    ranks = [server.accept()[0].makefile("rw", buffering=1) for _ in range(size)]
    for step in range(steps):
        wait_for_step(step)  # Until then it does not notice that a rank has died.
        total = sum(int(rank.readline()) for rank in ranks)
        for rank in ranks:
            print(total, file=rank, flush=True)
    print("total", total)
