"""A TLS connection that carries frames from one switch to another. Both must hold the job's key."""

import socket
import ssl
import struct

_LENGTH = struct.Struct("!I")
HANDSHAKE_S = 60.0
_LONGEST_READ = 1 << 18


def tls_context(key: str, *, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # Nobody else has this certificate, and no other is trusted.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(key)
    context.load_verify_locations(key)
    return context


class Tunnel:
    """It encrypts in memory, since an `SSLSocket` makes up to three system calls for each 16 KiB.

    Every failure is an `OSError`.
    """

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, launch: bytes) -> None:
        """`launch` tells this launch's switches from any that an earlier one has left."""
        self._connection = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._buffer = memoryview(bytearray(_LONGEST_READ))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(HANDSHAKE_S)
        self._shake_hands()
        self.send(launch)
        if self.receive() != launch:
            raise OSError("it belongs to another launch of the job")
        connection.settimeout(None)

    def send(self, frame: bytes) -> None:
        self._tls.write(_LENGTH.pack(len(frame)) + frame)
        self._connection.sendall(self._outgoing.read())

    def receive(self) -> bytes:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(part := self._tls.read(size))
            except ssl.SSLWantReadError:
                self._fill()
                continue
            if not part:
                raise ConnectionResetError("the other switch has closed the connection")
            size -= len(part)
        return b"".join(parts)

    def _fill(self) -> None:
        if count := self._connection.recv_into(self._buffer):
            self._incoming.write(self._buffer[:count])
        else:
            self._incoming.write_eof()

    def _shake_hands(self) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            finally:
                self._connection.sendall(self._outgoing.read())
            self._fill()
