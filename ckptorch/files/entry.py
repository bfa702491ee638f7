"""What was at a path at some moment."""

import errno
import os
import stat
from typing import Literal

from msgspec import Struct

from ckptorch.store import Blob

Kind = Literal["file", "directory", "link", "fifo", "unsaved"]

_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
}


class Original(Struct, frozen=True):
    """Where a file's first contents lie in the ledger's data file."""

    offset: int
    digest: str


class Entry(Struct, frozen=True, omit_defaults=True):
    """None in the place of an entry means that nothing was there."""

    kind: Kind
    """What is `unsaved` is left alone by a rollback."""
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    target: str = ""
    blob: Blob | None = None
    original: Original | None = None
    stamp: tuple[int, int] | None = None
    """Inode and ctime, where these with size and mtime prove the contents unchanged."""
    held: bool = False
    """The job had the file open or mapped."""

    def looks_like(self, other: "Entry") -> bool:
        return (self.size, self.mtime_ns) == (other.size, other.mtime_ns)

    def is_proven_by(self, status: os.stat_result) -> bool:
        unchanged = (self.size, self.mtime_ns) == (status.st_size, status.st_mtime_ns)
        return unchanged and self.stamp == (status.st_ino, status.st_ctime_ns)


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            return None
        raise


def kind_of(status: os.stat_result) -> Kind:
    return _KINDS.get(stat.S_IFMT(status.st_mode), "unsaved")


def describe(path: str, status: os.stat_result) -> Entry:
    """The entry for `path`, without a file's contents."""
    kind, mode = kind_of(status), stat.S_IMODE(status.st_mode)
    if kind == "file":
        kind = "file" if os.access(path, os.R_OK) else "unsaved"
        return Entry(kind, mode, status.st_size, status.st_mtime_ns)
    return Entry(kind, mode, target=os.readlink(path) if kind == "link" else "")
