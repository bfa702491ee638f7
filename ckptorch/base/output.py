"""Reads the end of a job's output files."""

import os
import re
from pathlib import Path

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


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
