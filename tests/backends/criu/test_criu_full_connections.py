"""Connections that hold as much as the kernel lets them."""

import select
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from ckptorch_criu import tcp
from support.store import MIB, noise


def sysctl(name):
    return int(Path("/proc/sys/net", name).read_text().split()[-1])


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def ends(resources):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = resources.enter_context(socket.create_connection(listener.getsockname()))
        return {0: sender, 1: resources.enter_context(listener.accept()[0])}


def read(receiver, size):
    receiver.settimeout(60)
    with receiver.makefile("rb") as stream:
        return stream.read(size)


def test_a_full_connection_keeps_its_bytes_through_a_save_and_a_restore(ends, resources):
    data = memoryview(noise(sysctl("ipv4/tcp_rmem") + sysctl("ipv4/tcp_wmem") + MIB))
    for _ in range(8):  # Reading makes the buffers grow to their limits.
        sent = 0
        while select.select([], [ends[0]], [], 0.05)[1]:
            sent += ends[0].send(data[sent:], socket.MSG_DONTWAIT)
        restored = tcp.restore(tcp.save(ends), resources)
        assert all(read(each[1], sent) == data[:sent] for each in (ends, restored))


def test_a_restore_has_room_to_spare_and_does_not_leave_it_to_the_job(ends, resources):
    tuned = sysctl("ipv4/tcp_wmem")
    if 2 * sysctl("core/wmem_max") < tuned + 2 * MIB:
        pytest.skip("net.core.wmem_max leaves no room to spare")
    saved = tcp.save(ends)
    saved[1].unread = data = noise(sysctl("ipv4/tcp_rmem") + tuned + MIB)
    restored = tcp.restore(saved, resources)
    assert restored[0].getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) <= tuned
    assert read(restored[1], len(data)) == data
