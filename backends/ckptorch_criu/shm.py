"""Removes the files that shm.c has hidden in a job's /dev/shm, once nothing uses them."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

LIBRARY = Path(__file__).with_name("libshm.so")


def collect_hidden_files(shm: Path) -> None:
    with suppress(OSError):
        for path in shm.glob(".ckptorch-deleted-*"):
            # The kernel grants a write lease only if nobody else has the file open or mapped,
            # and that includes a descriptor on its way through a socket.
            with suppress(OSError), path.open("rb", buffering=0) as file:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                os.unlink(path)
