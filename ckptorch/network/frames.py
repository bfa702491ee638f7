"""Reads the addresses in a frame: a virtio-net header, an Ethernet header, and an IPv4 packet."""

import socket
import struct
from typing import NamedTuple

LONGEST = 1 << 17

_IP = 10 + 14
DESTINATION = slice(_IP + 16, _IP + 20)
_SOURCE = slice(_IP + 12, _IP + 16)
SYN, RESET = 0x02, 0x04

Address = tuple[str, int]


class Flow(NamedTuple):
    protocol: int
    client: Address
    server: Address


def flow_of(frame: bytes) -> tuple[Flow, int] | None:
    """For TCP or UDP from a client. The number is TCP's flags."""
    header_words, fragment, protocol = struct.unpack_from("!B5xHxB", frame, _IP)
    if protocol not in (socket.IPPROTO_TCP, socket.IPPROTO_UDP) or fragment & 0x1FFF:
        return None
    start = _IP + 4 * (header_words & 0xF)
    client_port, server_port = struct.unpack_from("!HH", frame, start)
    client, server = socket.inet_ntoa(frame[_SOURCE]), socket.inet_ntoa(frame[DESTINATION])
    flags = frame[start + 13] if protocol == socket.IPPROTO_TCP else 0
    return Flow(protocol, (client, client_port), (server, server_port)), flags
