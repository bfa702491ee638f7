"""Somebody else, who writes in the job's folder throughout a chaos run, whether or not it runs."""

import os
import random
import threading
from contextlib import suppress
from pathlib import Path

from rig import SHARED, Failure


class LostWrite(Failure):
    pass


class Outsider:
    """Appends numbered lines to the files in `SHARED`: one that the job has open for reading, one
    that it wrote at its start, and two that it keeps appending to."""

    def __init__(self, directory: Path, seed: int) -> None:
        self.written: list[tuple[str, bytes]] = []
        self._directory = os.open(directory, os.O_RDONLY)  # The folder may be moved.
        self._chance = random.Random(seed)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def count_set_aside(self, directory: Path) -> int:
        """Call this once the job is removed. Raises if a line is nowhere to be found."""
        in_place = {name: (directory / name).read_bytes() for name in SHARED}
        files = filter(Path.is_file, directory.glob(".ckptorch/kept-*/**/*"))
        kept = b"".join(path.read_bytes() for path in files)
        moved = [(name, line) for name, line in self.written if line not in in_place[name]]
        if lost := [name for name, line in moved if line not in kept]:
            raise LostWrite(f"{len(lost)} outside writes are lost, from {', '.join({*lost})}")
        return len(moved)

    def _write(self) -> None:
        number = 0
        while not self._done.wait(self._chance.uniform(0, 0.2)):
            name, number = self._chance.choice(SHARED), number + 1
            line = b"outside %d\n" % number
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with (
                suppress(OSError),  # The disk is full.
                open(os.open(name, flags, 0o644, dir_fd=self._directory), "ab", 0) as file,
            ):
                if file.write(line) == len(line):
                    self.written.append((name, line))
