"""Follows a job's output files."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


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
