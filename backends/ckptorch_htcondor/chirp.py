"""A running job's line to its submit host: HTCondor's Chirp protocol, through starter and shadow.

The client in the bindings cannot be imported without them, and spins for ever if the line drops.
"""

import errno
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

BLOCK = 4 << 20
_PATIENCE_S = 300.0
_ERRORS = {
    -2: errno.EACCES,
    -3: errno.ENOENT,
    -4: errno.EEXIST,
    -6: errno.ENOSPC,
    -8: errno.ENOTSUP,
    -13: errno.EISDIR,
    -14: errno.ENOTDIR,
}

Word = str | int | PurePath


class Chirp:
    """For one thread. Raises `OSError`, and `ConnectionError` where trying again may help."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def close(self) -> None:
        if self._socket:
            self._replies.close()
            self._socket.close()
            self._socket = None

    def call(self, *words: Word, data: bytes = b"") -> int:
        line = b" ".join(re.sub(rb"([\\\s])", rb"\\\1", os.fsencode(str(word))) for word in words)
        with self._talking() as connection:
            connection.sendall(line + b"\n" + data)
            result = int(self._replies.readline())
        if result in _ERRORS:
            raise OSError(_ERRORS[result], os.strerror(_ERRORS[result]), str(words[1]))
        if result < 0:
            raise ConnectionError(f"the submit host failed to {words[0]} {words[1]} ({result})")
        return result

    def names(self, directory: PurePath) -> list[str]:
        return [name for name in os.fsdecode(self._fetch("getdir", directory)).split("\n") if name]

    def read(self, path: PurePath) -> Iterator[bytes]:
        with self._open(path, "r") as descriptor:
            while block := self._fetch("read", descriptor, BLOCK):
                yield block

    def write(
        self, path: PurePath, blocks: Iterable[bytes], flags: str, *, sync: bool = True
    ) -> None:
        """`flags` has w, with any of c (create), t (truncate) and a (append)."""
        with self._open(path, flags) as descriptor:
            for block in blocks:
                if self.call("write", descriptor, len(block), data=block) != len(block):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            if sync:
                self.call("fsync", descriptor)

    def replace(self, path: PurePath, blocks: Iterable[bytes], *, sync: bool = True) -> None:
        """Whenever the line drops, `path` holds all of `blocks` or what it held before."""
        draft = path.with_name(".ckptorch-upload.tmp")
        try:
            self.write(draft, blocks, "wct", sync=sync)
            self.call("rename", draft, path)
        except OSError:
            with suppress(OSError):
                self.call("unlink", draft)
            raise
        if sync:
            self.write(path.parent, (), "r")

    def _fetch(self, *words: Word) -> bytes:
        size = self.call(*words)
        with self._talking():
            data = self._replies.read(size)
            if len(data) < size:
                raise EOFError("its reply was cut short")
        return data

    @contextmanager
    def _open(self, path: PurePath, flags: str) -> Iterator[int]:
        # A starter that has lost its shadow aborts on `open`, but merely fails other requests.
        self.call("access", path.parent, os.F_OK)
        descriptor = self.call("open", path, flags, 0o600)
        with self._talking():
            self._replies.readline()  # The file's status.
        try:
            yield descriptor
        finally:
            with suppress(ConnectionError):
                self.call("close", descriptor)

    @contextmanager
    def _talking(self) -> Iterator[socket.socket]:
        try:
            yield self._socket or self._connect()
        except (OSError, EOFError, ValueError) as error:
            self.close()
            raise ConnectionError(f"no answer from HTCondor's Chirp service: {error}") from error

    def _connect(self) -> socket.socket:
        with open(os.environ.get("_CONDOR_CHIRP_CONFIG", "")) as config:
            host, port, cookie = config.read().split()
        self._socket = socket.create_connection((host, int(port)), _PATIENCE_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(f"cookie {cookie}\n".encode())
        if int(self._replies.readline()):
            raise ValueError("it refused the job's cookie")
        return self._socket
