"""Follows a job's output files."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Follower:
    """Copies each byte position of a file once, so what is rolled back and written again is not
    shown twice."""

    def __init__(self, path: Path, sink: BinaryIO, *, from_end: bool = False) -> None:
        self._path = path
        self._sink = sink
        self._offset = os.path.getsize(path) if from_end and path.exists() else 0

    def copy_new(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while block := file.read(1 << 20):
                self._sink.write(block)
                self._offset += len(block)
            self._sink.flush()


def last_lines(path: Path, count: int) -> list[str]:
    """As a terminal would leave them: of a progress bar, only its latest state."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
            text = _ESCAPE.sub("", file.read().decode(errors="replace"))
    except OSError:
        return []
    lines = (line.rstrip().rpartition("\r")[2].expandtabs() for line in text.split("\n"))
    return [line[:200] for line in lines if line][-count:]
