"""Plugs a network namespace into the private network.

The namespace gets both ends of a veth pair. Its programs use one end, and the switch reads and
writes frames at the other. Unlike a TUN device, that needs no access to anything in /dev.
"""

import os
import socket
import struct
from collections.abc import Callable
from ipaddress import IPv4Network

SUBNET = IPv4Network("198.18.0.0/16")
"""Reserved for benchmarks (RFC 2544), and so unlikely to hide a machine of the site's."""
NAME = "eth0"

NewSocket = Callable[[int, int, int], socket.socket]
"""Makes a socket in the namespace, from a family, a type and a protocol."""

_WIRE = "wire"
_LOOPBACK_INDEX, _INDEX, _WIRE_INDEX = 1, 1000, 1001
# Without ARP, an interface addresses each frame to itself. All have one address, so any takes it.
_MAC = bytes.fromhex("020000000001")
_MTU = 65000

# From linux/rtnetlink.h, if_link.h, veth.h and if_packet.h.
_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 20, 24
_REQUEST_ACK_CREATE = 0x405
_UP, _NO_ARP = 0x1, 0x80
_IFLA_ADDRESS, _IFLA_NAME, _IFLA_MTU, _IFLA_INFO = 1, 3, 4, 18
_INFO_KIND, _INFO_DATA, _VETH_PEER = 1, 2, 1
_IFA_LOCAL, _RTA_DESTINATION, _RTA_INTERFACE = 2, 1, 4
_MAIN_TABLE, _LOCAL_TABLE = 254, 255
_UNICAST, _LOCAL = (253, 1), (254, 2)  # A route's scope and type.
_SOL_PACKET, _PACKET_VNET_HDR, _ETH_P_IP = 263, 15, 0x0800
_ANYWHERE = IPv4Network("0.0.0.0/0")
_WIRE_BUFFER_BYTES = 16 << 20  # The kernel cuts this down to net.core.rmem_max.


def address_of(part: int) -> str:
    return str(SUBNET[part + 1])


def plug_in_part(new_socket: NewSocket, address: str) -> None:
    """All that is not for the namespace itself goes to the switch."""
    with new_socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        _add_pair(kernel)
        header = struct.pack("=4BI", socket.AF_INET, SUBNET.prefixlen, 0, 0, _INDEX)
        _ask(kernel, _NEW_ADDRESS, header + _attribute(_IFA_LOCAL, socket.inet_aton(address)))
        _add_route(kernel, _MAIN_TABLE, _ANYWHERE, _UNICAST, _INDEX)


def plug_in_gateway(new_socket: NewSocket) -> None:
    """The namespace takes every address outside the private network for its own."""
    with new_socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        _ask(kernel, _NEW_LINK, _link(_LOOPBACK_INDEX, _UP))
        _add_pair(kernel)
        _add_route(kernel, _LOCAL_TABLE, SUBNET, _UNICAST, _INDEX)
        _add_route(kernel, _LOCAL_TABLE, _ANYWHERE, _LOCAL, _LOOPBACK_INDEX)


def open_wire(new_socket: NewSocket) -> socket.socket:
    """A socket for the namespace's IPv4 frames.

    Each has a header that says what is left to do for it, so that nobody has to compute checksums.
    """
    wire = new_socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    wire.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _WIRE_BUFFER_BYTES)
    wire.bind((_WIRE, _ETH_P_IP))
    return wire


def _add_pair(kernel: socket.socket) -> None:
    def end(index: int, name: str) -> bytes:
        mtu = _attribute(_IFLA_MTU, struct.pack("=I", _MTU))
        return _link(index, _NO_ARP) + _attribute(_IFLA_NAME, f"{name}\0".encode()) + mtu

    peer = _attribute(_INFO_DATA, _attribute(_VETH_PEER, end(_WIRE_INDEX, _WIRE)))
    kind = _attribute(_IFLA_INFO, _attribute(_INFO_KIND, b"veth\0") + peer)
    _ask(kernel, _NEW_LINK, end(_INDEX, NAME) + _attribute(_IFLA_ADDRESS, _MAC) + kind)
    for index in (_WIRE_INDEX, _INDEX):
        _ask(kernel, _NEW_LINK, _link(index, _UP))


def _add_route(
    kernel: socket.socket, table: int, to: IPv4Network, kind: tuple[int, int], index: int
) -> None:
    static = 4
    header = struct.pack("=8B4x", socket.AF_INET, to.prefixlen, 0, 0, table, static, *kind)
    destination = _attribute(_RTA_DESTINATION, to.network_address.packed)
    interface = _attribute(_RTA_INTERFACE, struct.pack("=I", index))
    _ask(kernel, _NEW_ROUTE, header + destination + interface)


def _link(index: int, flags_to_set: int) -> bytes:
    return struct.pack("=4xiII", index, flags_to_set, flags_to_set)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _ask(kernel: socket.socket, kind: int, body: bytes) -> None:
    kernel.send(struct.pack("=IHH8x", 16 + len(body), kind, _REQUEST_ACK_CREATE) + body)
    if code := -struct.unpack_from("=i", kernel.recv(1 << 12), 16)[0]:
        raise OSError(code, os.strerror(code))
