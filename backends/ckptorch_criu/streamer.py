"""Serves an image to `criu restore --stream`, which reads each file from a pipe.

CRIU names a file, is told whether it exists, and if so passes the pipe. Both messages are protocol
buffers of one field, behind their length.
"""

import socket
import struct

from ckptorch.sdk import ImageReader

SOCKET = "streamer-serve.sock"

_LENGTH = struct.Struct("=I")
_FIRST_FIELD_AS_NUMBER = 0x08


def serve(image: ImageReader, criu: socket.socket) -> None:
    while header := criu.recv(_LENGTH.size, socket.MSG_WAITALL):
        request = criu.recv(_LENGTH.unpack(header)[0], socket.MSG_WAITALL)
        name = request[2:].decode()  # Past the field's tag and length: names are under 128 bytes.
        exists = name in image.names
        reply = bytes([_FIRST_FIELD_AS_NUMBER, exists])
        criu.sendall(_LENGTH.pack(len(reply)) + reply)
        if exists:
            for pipe in socket.recv_fds(criu, 1, 1)[1]:
                image.send(name, pipe)
