"""Puts one part of a group on its private network, and checks that it can be saved there."""

from contextlib import closing, suppress
from ipaddress import ip_address

from ckptorch.errors import EngineError, UnfitNodeError
from ckptorch.network import interface
from ckptorch.sandbox.container import Container, NamespaceError
from ckptorch.sdk.open_resources import TcpState, tcp_table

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
    for row in tcp_table(container.root.parent):
        is_private = ip_address(row.remote[0]) in interface.SUBNET
        if is_private and not row.inode and row.state in _UNSETTLED:
            peer = f"{row.remote[0]}:{row.remote[1]}"
            raise EngineError(f"a connection to {peer} was not yet accepted, or not yet closed")


def _forbidden(cause: str) -> UnfitNodeError:
    return UnfitNodeError(
        f"A group on several nodes needs a private network, but this host {cause}. Set "
        "`engine: signal` and let the ranks save themselves."
    )
