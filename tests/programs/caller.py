"""A rank that talks to a server outside its job: `caller HOST`. `caller HOST serve` is that one."""

import socket
import struct
import sys
import threading
import time

from gate import wait_for_step

ECHO, BREAKS_OFF, CLOSED, SLOW = ((sys.argv[1], port) for port in range(7001, 7005))


def echo(connection):
    with connection:
        while data := connection.recv(1 << 16):
            connection.sendall(data)


def break_off(connection):
    with connection:
        connection.recv(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def read_slowly(connection):
    total = 0
    while data := connection.recv(1 << 16):
        total += len(data)
        time.sleep(0.02)
    print(f"{total}\n", end="", flush=True)


def accept(server, handle):
    while True:
        threading.Thread(target=handle, args=[server.accept()[0]]).start()


def serve():
    for address, handle in ((ECHO, echo), (BREAKS_OFF, break_off), (SLOW, read_slowly)):
        threading.Thread(target=accept, args=[socket.create_server(address), handle]).start()
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(ECHO)
        print("serving", flush=True)
        while True:
            server.sendto(*server.recvfrom(1 << 16))


def ask(connection, data=b"hello"):
    connection.sendall(data)
    return connection.recv(len(data)).decode()


def download():
    data = bytes(range(256)) * 20_000
    with socket.create_connection(ECHO) as connection:

        def send():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        return connection.makefile("rb").read() == data


def datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.connect(ECHO)
        return ask(client)


def report(name, attempt):
    try:
        print(name, attempt(), flush=True)
    except OSError as error:
        print(name, type(error).__name__, flush=True)


if sys.argv[2:]:
    serve()
with socket.socket() as given_up:
    given_up.setblocking(False)
    given_up.connect_ex(ECHO)
lasting = socket.create_connection(ECHO, timeout=50)
lasting.settimeout(None)
report("download", download)
report("datagram", datagram)
report("closed", lambda: socket.create_connection(CLOSED))
report("broken", lambda: ask(socket.create_connection(BREAKS_OFF)))
print("step 1", flush=True)
wait_for_step(1)
report("after a cut", lambda: ask(lasting))
print("step 2", flush=True)
report("after a restore", lambda: lasting.recv(1))
report("anew", lambda: ask(socket.create_connection(ECHO)))
with socket.create_connection(SLOW) as upload:
    upload.sendall(bytes(12_000_000))
