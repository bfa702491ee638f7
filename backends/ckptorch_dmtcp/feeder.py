"""Streams an image into `dmtcp_restart`.

That cannot read a FIFO, but it does read a pipe from `gzip -d` if a file starts like a compressed
one. So it gets stubs of that kind, and a `gzip` that only passes its output pipe to the supervisor.
"""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ckptorch.sdk import ImageReader
from ckptorch.sdk.engine_tools import unix_server

_GZIP = Path(__file__).with_name("gzip")
_SOCKET = "images.sock"  # As in gzip.c.
_GZIP_MAGIC = b"\x1f"
_STUB_BYTES = 1 << 16  # DMTCP first reads a header's worth.


@contextmanager
def feeding(image: ImageReader, directory: Path) -> Iterator[list[Path]]:
    """Yields the stubs. Restart from them in `directory`, with `.` first on PATH."""
    stubs = []
    for name in sorted(image.names):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".dmtcp"):
            path.write_bytes((_GZIP_MAGIC + os.fsencode(name) + b"\n").ljust(_STUB_BYTES))
            stubs.append(path)
        else:
            with path.open("wb") as file:  # A deleted file that the job had open.
                file.writelines(image.stream(name))
    shutil.copyfile(_GZIP, directory / _GZIP.name)
    (directory / _GZIP.name).chmod(0o700)
    with unix_server(directory / _SOCKET, partial(_take_pipe, image)):
        yield stubs


def _take_pipe(image: ImageReader, gzip: socket.socket) -> None:
    name, pipes, *_ = socket.recv_fds(gzip, 4096, 1)
    for pipe in pipes:
        image.send(os.fsdecode(name), pipe)
