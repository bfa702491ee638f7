"""Two ranks measure their connection: the time of a round trip, and the bytes per second."""

import os
import socket
import statistics
import time

TRIPS, BLOCK, BLOCKS = 5000, 1 << 20, 1024
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

if os.environ["RANK"] == "0":
    link = socket.create_server(address).accept()[0]
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    trips = []
    for _ in range(TRIPS):
        began = time.perf_counter()
        link.sendall(b"?")
        link.recv(1)
        trips.append(time.perf_counter() - began)
    began, block = time.perf_counter(), bytes(BLOCK)
    for _ in range(BLOCKS):
        link.sendall(block)
    link.recv(1)
    print(statistics.median(trips), BLOCK * BLOCKS / (time.perf_counter() - began))
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(TRIPS):
        link.sendall(link.recv(1))
    buffer = bytearray(BLOCK)
    for _ in range(BLOCKS):
        link.recv_into(buffer, BLOCK, socket.MSG_WAITALL)
    link.sendall(b"!")
