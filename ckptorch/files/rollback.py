"""Rolls files back. Whatever that removes or overwrites is first set aside.

Every step compares what is there with what should be, so a rollback that was killed is simply
run again.
"""

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ckptorch.base.durable import open_private
from ckptorch.base.paths import PathMap
from ckptorch.files.file_log import FileLog
from ckptorch.files.snapshot import Entry, Files, describe, kind_of, status_of, status_reader
from ckptorch.store import Store


class Rollback:
    def __init__(
        self,
        paths: PathMap,
        store: Store,
        file_log: FileLog,
        aside: Path,
        warn: Callable[[str], None],
    ) -> None:
        """`aside` is created only if something is displaced."""
        self.displaced: list[str] = []
        self._paths = paths
        self._store = store
        self._file_log = file_log
        self._aside = aside
        self._warn = warn

    def apply(self, wanted: Files) -> None:
        read_status = status_reader(self._paths)
        for path in sorted(wanted):
            if (status := read_status(path)) and stat.S_ISDIR(status.st_mode):
                _grant_access(self._paths.outside(path), status, os.R_OK | os.W_OK | os.X_OK)
        for path in sorted(wanted, reverse=True):
            if status := read_status(path):
                self._remove_if_wrong_kind(path, status, wanted[path])
        present = [(path, entry) for path, entry in sorted(wanted.items()) if entry]
        for path, entry in present:
            self._put_back(path, entry)
        # Last, because a directory may have to be read-only.
        for path, entry in reversed(present):
            if entry.kind not in ("link", "unsaved"):
                _set_attributes(self._paths.outside(path), entry)

    def _remove_if_wrong_kind(self, path: str, status: os.stat_result, entry: Entry | None) -> None:
        outside = self._paths.outside(path)
        found = describe(outside, status)
        if entry and entry.kind == "unsaved":
            if entry.size and not entry.same_size_and_time(found):
                self._warn(f"{path} has changed and was never saved, so it is not rolled back.")
        elif entry and (entry.kind, entry.target) == (kind_of(status), found.target):
            pass
        elif found.kind == "directory":
            with suppress(OSError):  # Somebody else's files are in it.
                os.rmdir(outside)
        elif kind_of(status) in ("file", "link"):
            shutil.move(outside, self._place_aside(path))
        else:
            os.unlink(outside)

    def _put_back(self, path: str, entry: Entry) -> None:
        outside = self._paths.outside(path)
        status = status_of(outside)
        if entry.kind == "unsaved" or (status and entry.kind != "file"):
            return
        if status and entry.is_unchanged(status):
            return
        os.makedirs(os.path.dirname(outside), exist_ok=True)
        if entry.kind == "directory":
            os.mkdir(outside)
        elif entry.kind == "link":
            os.symlink(entry.target, outside)
        elif entry.kind == "fifo":
            os.mkfifo(outside)
        else:
            self._put_back_contents(path, entry, status)

    def _put_back_contents(self, path: str, entry: Entry, status: os.stat_result | None) -> None:
        outside, intact = self._paths.outside(path), 0
        if status:
            _grant_access(outside, status, os.R_OK)
            with open(outside, "rb") as file:
                intact = self._matching_prefix(entry, file)
                if intact == entry.size == status.st_size:
                    return
                if intact < status.st_size:
                    self._copy_aside(path, file, intact)
            _grant_access(outside, status, os.R_OK | os.W_OK)
        # In place, so that hard links, the owner and other people's open descriptors stay valid.
        with open(os.open(outside, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if entry.blob:
                self._store.write_from(entry.blob, file.fileno(), intact)
            elif intact < entry.size:
                file.writelines(self._file_log.contents(entry))
            file.truncate(entry.size)

    def _matching_prefix(self, entry: Entry, file: BinaryIO) -> int:
        if entry.blob:
            return self._store.matching_prefix(entry.blob, file.fileno())
        differing = sum(file.read(len(block)) != block for block in self._file_log.contents(entry))
        return 0 if differing else entry.size

    def _copy_aside(self, path: str, file: BinaryIO, start: int) -> None:
        place = self._place_aside(path)
        if start:
            place = place.with_name(f"{place.name[:50]}.from-byte-{start}")
        file.seek(start)
        with open(place, "ab", opener=open_private) as copy:
            shutil.copyfileobj(file, copy)

    def _place_aside(self, path: str) -> Path:
        self.displaced.append(path)
        place = self._aside / path.lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


def _grant_access(path: str, status: os.stat_result, access: int) -> None:
    """The job may have taken its own rights away since. The saved mode is put back at the end."""
    if not os.access(path, access):
        with suppress(PermissionError):
            os.chmod(path, stat.S_IMODE(status.st_mode) | access << 6)


def _set_attributes(path: str, entry: Entry) -> None:
    status = os.lstat(path)
    with suppress(PermissionError):  # The job may write to a file that somebody else owns.
        if stat.S_IMODE(status.st_mode) != entry.mode:
            os.chmod(path, entry.mode)
        if entry.kind == "file" and status.st_mtime_ns != entry.mtime_ns:
            os.utime(path, ns=(status.st_atime_ns, entry.mtime_ns))
