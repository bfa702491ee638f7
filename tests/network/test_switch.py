"""Two network namespaces, joined by their switches."""

import socket
import ssl
from contextlib import ExitStack, closing

import pytest

from ckptorch.network import key
from ckptorch.network.control import Switch
from ckptorch.network.interface import address_of
from ckptorch.runtime.private_network import plug_in
from ckptorch.sandbox.container import Container

PORT = 5000


def key_in(directory):
    if not directory.exists():
        directory.mkdir()
        key.renew(directory)
    return directory / key.FILE


@pytest.fixture
def new_part(tmp_path):
    """Returns the part's switch, and a UDP socket on its network."""
    with ExitStack() as resources:

        def make(number, job="job", launch="first"):
            box = resources.enter_context(closing(Container(namespaces=True, own_network=True)))
            plug_in(box, address_of(number))
            switch = Switch(box, key_in(tmp_path / job), launch, is_local=True)
            resources.callback(switch.close)
            end = resources.enter_context(box.new_socket(socket.AF_INET, socket.SOCK_DGRAM, 0))
            end.bind((address_of(number), PORT))
            end.settimeout(60)
            return switch, end

        yield make


def connect(switch, other, number):
    return switch.connect({address_of(number): ("127.0.0.1", other.port)})


def test_frames_that_were_held_are_saved_and_delivered_after_a_restore(new_part, tmp_path):
    held, sender = new_part(0)
    sender.sendto(b"on its way", (address_of(1), PORT))
    frames = tmp_path / "frames"
    while not frames.exists() or b'"frames":[]' in frames.read_bytes():
        held.save_frames(frames)
    (restored, _), (other, receiver) = new_part(0), new_part(1)
    connect(restored, other, 1)
    restored.restore_frames(frames)
    for switch in (restored, other):
        switch.release()
    assert receiver.recvfrom(99) == (b"on its way", (address_of(0), PORT))


@pytest.mark.parametrize(
    ("stranger", "cause"),
    [({"job": "another"}, "certificate verify failed"), ({"launch": "other"}, "another launch")],
)
def test_a_switch_sends_only_to_its_own_job_and_launch(new_part, stranger, cause):
    address, error = connect(new_part(0)[0], new_part(1, **stranger)[0], 1)
    assert address == address_of(1) and cause in error


@pytest.mark.parametrize("has_other_key", [False, True])
def test_without_the_jobs_key_nobody_is_let_in(new_part, tmp_path, has_other_key):
    switch, receiver = new_part(1)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if has_other_key:
        context.load_cert_chain(key_in(tmp_path / "another"))
    with (
        context.wrap_socket(socket.create_connection(("127.0.0.1", switch.port))) as link,
        pytest.raises(ssl.SSLError, match="alert"),
    ):
        link.recv(1)
    friend, sender = new_part(0)
    connect(friend, switch, 1)
    for each in (friend, switch):
        each.release()
    sender.sendto(b"still serving", (address_of(1), PORT))
    assert receiver.recv(99) == b"still serving"
    assert (tmp_path / "job" / key.FILE).stat().st_mode & 0o077 == 0
