"""Helpers for engines that drive another program."""

import fcntl
import os
import re
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptorch.sdk.engine import ImageWriter, Installation


def identify(
    programs: Iterable[str | Path | None], version_pattern: str, env: Mapping[str, str]
) -> list[Installation]:
    """Those of the programs that exist, each with the version that it prints."""
    found = []
    for path in dict.fromkeys(os.path.abspath(program) for program in programs if program):
        version = None
        with suppress(OSError, subprocess.TimeoutExpired):
            reply = subprocess.run(
                [path, "--version"], env=env, capture_output=True, timeout=60, check=False
            )
            version = re.search(version_pattern, os.fsdecode(reply.stdout))
        found.append(Installation(path, version[1] if version else "unknown"))
    return found


@contextmanager
def serving(path: Path, converse: Callable[[socket.socket], None]) -> Iterator[None]:
    """Listen on a Unix socket, and `converse` with one client after another, on a thread."""

    def accept_all() -> None:
        with suppress(OSError):  # The listener was shut down.
            while True:
                with listener.accept()[0] as client, suppress(OSError):  # It has died.
                    converse(client)

    with socket.socket(socket.AF_UNIX) as listener:
        directory = os.open(path.parent, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{directory}/{path.name}")  # An address has 108 bytes.
        finally:
            os.close(directory)
        listener.listen()
        threading.Thread(target=accept_all, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


class FifoDrain:
    """Streams the FIFOs that a program writes into an image, each on a thread of its own."""

    def __init__(self, image: ImageWriter) -> None:
        self._image = image
        self._waiting: dict[int, str] = {}
        self._threads: list[threading.Thread] = []

    def watch(self, fifo: Path, name: str) -> None:
        """If a writer opens `fifo`, what it writes becomes the image's file `name`."""
        self._waiting[os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)] = name

    def pump(self, timeout: float = 0.0) -> None:
        """Start on the FIFOs that have had a writer. Call this while the program runs."""
        poller = select.poll()
        for descriptor in self._waiting:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(timeout * 1000):
            name = self._waiting.pop(descriptor)
            thread = threading.Thread(target=self._read, args=(descriptor, name), daemon=True)
            thread.start()
            self._threads.append(thread)

    def finish(self) -> None:
        """Wait for the streams' ends. Their writers must have closed them, or be dead."""
        self.pump()
        while self._waiting:
            os.close(self._waiting.popitem()[0])
        for thread in self._threads:
            thread.join()

    def _read(self, descriptor: int, name: str) -> None:
        with open(descriptor, "rb", buffering=0):
            os.set_blocking(descriptor, True)
            with suppress(OSError):  # Past the user's allowance of pipe buffers.
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)
            self._image.add_stream(name, descriptor)
