"""A client for Chirp, the protocol by which a running job reaches its submit host's files.

The client in the bindings cannot be imported without them, and hangs if the connection drops.
"""

import errno
import os
import re
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partialmethod
from pathlib import PurePath

_BLOCK_BYTES = 4 << 20
_TIMEOUT_S = 300.0
_ERRORS = {
    -2: errno.EACCES,
    -3: errno.ENOENT,
    -4: errno.EEXIST,
    -6: errno.ENOSPC,
    -8: errno.ENOTSUP,
    -13: errno.EISDIR,
    -14: errno.ENOTDIR,
}
_ADVICE = {
    errno.EACCES: " (by its permissions, or by the pool's LIMIT_DIRECTORY_ACCESS)",
    errno.ENOTSUP: " (the pool must allow ENABLE_CHIRP_IO)",
}

Word = str | int | PurePath


class Chirp(threading.local):
    """Implements `RemoteFiles`. Each thread has a connection of its own."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def close(self) -> None:
        if self._socket:
            self._replies.close()
            self._socket.close()
            self._socket = None

    def call(self, *words: Word, data: bytes = b"") -> int:
        line = b" ".join(re.sub(rb"([\\\s])", rb"\\\1", os.fsencode(str(word))) for word in words)
        with self._connection() as connection:
            connection.sendall(line + b"\n" + data)
            result = int(self._replies.readline())
        if result in _ERRORS:
            number = _ERRORS[result]
            raise OSError(number, os.strerror(number) + _ADVICE.get(number, ""), str(words[1]))
        if result < 0:
            raise ConnectionError(f"the submit host failed to {words[0]} {words[1]} ({result})")
        return result

    def listdir(self, path: PurePath) -> list[str]:
        return [name for name in os.fsdecode(self._fetch("getdir", path)).split("\n") if name]

    def stat(self, path: PurePath) -> os.stat_result:
        self.call("stat", path)
        with self._connection():
            fields = map(int, self._replies.readline().split())
            device, inode, mode, links, user, group, _, size, _, _, *times = fields
        return os.stat_result((mode, inode, device, links, user, group, size, *times))

    def read(self, path: PurePath) -> Iterator[bytes]:
        with self._open(path, "r") as descriptor:
            while block := self._fetch("read", descriptor, _BLOCK_BYTES):
                yield block

    def append(self, path: PurePath, blocks: Iterable[bytes], *, sync: bool = True) -> None:
        self._write(path, blocks, "wa", sync)

    def replace(self, path: PurePath, blocks: Iterable[bytes], *, sync: bool = True) -> None:
        draft = path.with_name(".ckptorch-upload.tmp")
        try:
            self._write(draft, blocks, "wct", sync)
            self.call("rename", draft, path)
        except OSError:
            with suppress(OSError):
                self.unlink(draft)
            raise
        if sync:
            self._write(path.parent, (), "r", sync)

    def touch(self, path: PurePath) -> None:
        # Chirp's `utime` would take this node's time, but a write bears the submit host's.
        self._write(path, list(self.read(path)), "w", sync=False)

    truncate = partialmethod(call, "truncate")
    mkdir = partialmethod(call, "mkdir")
    chmod = partialmethod(call, "chmod")
    link = partialmethod(call, "link")
    symlink = partialmethod(call, "symlink")
    unlink = partialmethod(call, "unlink")

    def _write(self, path: PurePath, blocks: Iterable[bytes], flags: str, sync: bool) -> None:
        """`flags` has w, with any of c (create), t (truncate) and a (append)."""
        with self._open(path, flags) as descriptor:
            for block in blocks:
                if self.call("write", descriptor, len(block), data=block) != len(block):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            if sync:
                self.call("fsync", descriptor)

    def _fetch(self, *words: Word) -> bytes:
        size = self.call(*words)
        with self._connection():
            data = self._replies.read(size)
            if len(data) < size:
                raise EOFError("its reply was cut short")
        return data

    @contextmanager
    def _open(self, path: PurePath, flags: str) -> Iterator[int]:
        # A starter that has lost its shadow aborts on `open`, but merely fails other requests.
        self.call("access", path.parent, os.F_OK)
        descriptor = self.call("open", path, flags, 0o600)
        with self._connection():
            self._replies.readline()  # The file's status.
        try:
            yield descriptor
        finally:
            with suppress(ConnectionError):
                self.call("close", descriptor)

    @contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        try:
            yield self._socket or self._connect()
        except (OSError, EOFError, ValueError) as error:
            self.close()
            raise ConnectionError(f"no answer from HTCondor's Chirp service: {error}") from error

    def _connect(self) -> socket.socket:
        with open(os.environ.get("_CONDOR_CHIRP_CONFIG", "")) as config:
            host, port, cookie = config.read().split()
        self._socket = socket.create_connection((host, int(port)), _TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(f"cookie {cookie}\n".encode())
        if int(self._replies.readline()):
            raise ValueError("it refused the job's cookie")
        return self._socket
