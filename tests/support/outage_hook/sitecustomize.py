"""Makes file operations fail in ckptorch's own processes, while $CKPTORCH_TEST_OUTAGE exists.

That file holds an errno, and a regular expression for the paths that fail. See ../outage.py.
"""

import os
import re

CONTROL = os.environ.get("CKPTORCH_TEST_OUTAGE")
EVENTS = ("open", "os.listdir", "os.scandir", "os.utime", "os.rename", "os.remove", "os.link")


def fail_if_out(path):
    try:
        code, _, pattern = os.readlink(CONTROL).partition(" ")
    except FileNotFoundError:
        return
    if re.search(pattern, name := os.fsdecode(path)):
        os.close(os.open(f"{CONTROL}.hit", os.O_CREAT))
        raise OSError(int(code), os.strerror(int(code)), name)


def audit(event, arguments):
    if event in EVENTS and isinstance(arguments[0], str | bytes | os.PathLike):
        fail_if_out(arguments[0])


def by_descriptor(real):
    def call(descriptor, *arguments):
        fail_if_out(os.readlink(f"/proc/self/fd/{descriptor}"))
        return real(descriptor, *arguments)

    return call


if CONTROL:
    import sys

    sys.addaudithook(audit)
    for name in ("pread", "pwrite", "fsync", "fdatasync"):
        setattr(os, name, by_descriptor(getattr(os, name)))

if speed := os.environ.get("CKPTORCH_TEST_LEASE_SPEED"):
    from ckptorch.record import lease

    for name in ("HEARTBEAT_S", "SAFE_S", "STALE_S"):
        setattr(lease, name, getattr(lease, name, 0) / float(speed))
