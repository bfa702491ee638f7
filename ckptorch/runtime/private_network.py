"""Puts one part of a group on its private network, and checks that it can be saved there."""

from contextlib import closing, suppress
from ipaddress import ip_address

from ckptorch.errors import EngineError, UnfitNodeError
from ckptorch.network import interface
from ckptorch.sandbox.container import Container, NamespaceError
from ckptorch.sdk.open_resources import Address, TcpState, tcp_table

# In these states a connection has bytes to deliver, or a peer that takes it for established.
_UNSETTLED = (
    *(TcpState.SYN_RECV, TcpState.ESTABLISHED, TcpState.CLOSE_WAIT),
    *(TcpState.FIN_WAIT1, TcpState.CLOSING, TcpState.LAST_ACK),
)


def plug_in(container: Container, address: str) -> None:
    """Raises `UnfitNodeError`."""
    if not container.has_namespaces:
        raise _forbidden("allows no network namespaces")
    try:
        interface.plug_in_part(container.new_socket, address)
        interface.open_wire(container.new_socket).close()
    except (OSError, EngineError) as error:
        raise _forbidden(f"allows no veth device or packet socket ({error})") from error
    # Many programs tell their peers to connect to their host's name. This one needs no lookup.
    with suppress(EngineError):  # A site may forbid UTS namespaces alone.
        container.set_hostname(address)


def check_is_allowed() -> None:
    """Raises `UnfitNodeError` if this host cannot be on a private network."""
    try:
        with closing(Container(namespaces=True, own_network=True)) as container:
            plug_in(container, interface.address_of(0))
    except NamespaceError as error:
        raise _forbidden("allows no network namespaces") from error


def check_is_settled(container: Container) -> None:
    """The part must be frozen. An image has only the connections that a process has open."""
    for host, port in _peers_of_unsettled_connections(container):
        if ip_address(host) in interface.SUBNET:
            raise EngineError(f"a connection to {host}:{port} was not yet accepted or closed")


def is_sending_outside(container: Container) -> bool:
    """Whether a member has closed a connection to another machine, with bytes left to send."""
    peers = (ip_address(host) for host, _ in _peers_of_unsettled_connections(container))
    return any(not peer.is_loopback and peer not in interface.SUBNET for peer in peers)


def _peers_of_unsettled_connections(container: Container) -> list[Address]:
    table = tcp_table(container.root.parent)
    return [row.remote for row in table if not row.inode and row.state in _UNSETTLED]


def _forbidden(cause: str) -> UnfitNodeError:
    return UnfitNodeError(
        f"A group on several nodes needs a private network, but this host {cause}. Set "
        "`engine: signal` and let the ranks save themselves."
    )
