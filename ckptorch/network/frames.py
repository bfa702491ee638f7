"""Reads the addresses in a frame: a virtio-net header, an Ethernet header, and an IPv4 packet."""

import socket
import struct
from typing import NamedTuple

LONGEST = 1 << 17

_IP = 10 + 14
DESTINATION = slice(_IP + 16, _IP + 20)
_SOURCE = slice(_IP + 12, _IP + 16)
_SYN, _ACK = 0x02, 0x10

Address = tuple[str, int]


class Flow(NamedTuple):
    protocol: int
    client: Address
    server: Address


def flow_begun_by(frame: bytes) -> Flow | None:
    """For a TCP connection's first packet, or for any UDP datagram."""
    header_words, fragment, protocol = struct.unpack_from("!B5xHxB", frame, _IP)
    if protocol not in (socket.IPPROTO_TCP, socket.IPPROTO_UDP) or fragment & 0x1FFF:
        return None
    start = _IP + 4 * (header_words & 0xF)
    if protocol == socket.IPPROTO_TCP and frame[start + 13] & (_SYN | _ACK) != _SYN:
        return None
    client_port, server_port = struct.unpack_from("!HH", frame, start)
    client, server = socket.inet_ntoa(frame[_SOURCE]), socket.inet_ntoa(frame[DESTINATION])
    return Flow(protocol, (client, client_port), (server, server_port))
