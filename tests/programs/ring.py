"""Ranks that add up numbers at each gated step, and all the while stream blocks round a ring.

So bytes are on their way at every cut. A rank fails if one of its blocks is lost or repeated.
"""

import os
import socket
import sys
import threading
import time
from itertools import count

from gate import wait_for_step

steps, rank, size = int(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
received = 0


def connect(address):
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.02)


def gather(text):
    """Every rank's text, in order."""
    if rank:
        print(rank, text, file=others[0], flush=True)
        return others[0].readline().split()
    texts = [text, *(line.split()[1] for line in sorted(each.readline() for each in others))]
    for each in others:
        print(*texts, file=each, flush=True)
    return texts


def block(number):
    return number.to_bytes(8, "big") * 5000


def send(connection):
    for number in count():
        connection.sendall(block(number))
        time.sleep(0.004)


def receive(stream):
    global received
    while len(data := stream.read(len(block(0)))) == len(block(0)):
        if data != block(received):
            os._exit(9)
        received += 1


if rank:
    others = [connect(master).makefile("rw")]
else:
    server = socket.create_server(master)
    others = [server.accept()[0].makefile("rw") for _ in range(size - 1)]
listener = socket.create_server(("", 0))
addresses = gather(f"{socket.gethostbyname(socket.gethostname())}:{listener.getsockname()[1]}")
host, port = addresses[(rank + 1) % size].split(":")
onward, inward = connect((host, int(port))), listener.accept()[0].makefile("rb")
threading.Thread(target=send, args=[onward], daemon=True).start()
threading.Thread(target=receive, args=[inward], daemon=True).start()

value = rank + 1
for step in range(steps):
    wait_for_step(step)
    enough = received + 20
    while received < enough:
        time.sleep(0.01)
    value += sum(map(int, gather(value)))
    with open(f"rank-{rank}.txt", "a") as file:
        print(value, file=file)
    print("step", step + 1, value, flush=True)
os._exit(0)  # The threads may be in the middle of a write.
