"""Carries out a rollback's steps. Whatever that removes or overwrites is first set aside.

Every step compares what is there with what should be, so a rollback that was killed is simply
run again.
"""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from blake3 import blake3

from ckptorch.base.paths import PathMap
from ckptorch.files.aside import Aside
from ckptorch.files.file_log import FileLog
from ckptorch.files.snapshot import Entry, describe, kind_of, status_of, status_reader
from ckptorch.store import Store

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Undo:
    path: str
    entry: Entry | None
    """What is to be there."""
    status: os.stat_result | None
    """What was there when this was decided."""
    is_jobs: bool = False
    """It is certain that only the job wrote what this displaces. That never holds outside its own
    directories, where somebody else may write at the same moment as it does."""
    is_forced: bool = False
    """Whatever is in the way is set aside too, whoever made it."""


def matching_prefix(store: Store, entry: Entry | None, file: BinaryIO) -> int:
    """How many of the file's leading bytes are known to be those of `entry`."""
    if entry and entry.blob:
        return store.matching_prefix(entry.blob, file.fileno())
    if not (entry and entry.original):
        return 0
    digest = blake3()
    for start in range(0, entry.size, _BLOCK):
        digest.update(os.pread(file.fileno(), min(_BLOCK, entry.size - start), start))
    return entry.size if digest.hexdigest() == entry.original.digest else 0


class Rollback:
    def __init__(
        self,
        paths: PathMap,
        store: Store,
        file_log: FileLog,
        aside: Aside,
        warn: Callable[[str], None],
    ) -> None:
        self.changed: set[str] = set()
        self.overtaken: set[str] = set()
        """Left alone, because somebody wrote to them while the rollback was under way."""
        self.not_empty: list[str] = []
        """Directories that were to go, but have somebody else's files in them. Children first."""
        self._paths = paths
        self._store = store
        self._file_log = file_log
        self._aside = aside
        self._warn = warn

    def apply(self, undos: Sequence[Undo]) -> None:
        undos = sorted(undos, key=lambda undo: undo.path)
        read_status = status_reader(self._paths)
        for undo in undos:
            if (status := read_status(undo.path)) and stat.S_ISDIR(status.st_mode):
                _grant_access(self._paths.outside(undo.path), status, os.R_OK | os.W_OK | os.X_OK)
        for undo in reversed(undos):
            if status := read_status(undo.path):
                self._remove_if_wrong(undo, status)
        for undo in undos:
            if undo.entry and undo.entry.kind != "unsaved" and undo.path not in self.overtaken:
                self._put_back(undo, undo.entry)
        # Last, because a directory may have to be read-only.
        for undo in reversed(undos):
            entry = undo.entry
            if entry and entry.kind not in ("link", "unsaved") and undo.path not in self.overtaken:
                _set_attributes(self._paths.outside(undo.path), entry)

    def _remove_if_wrong(self, undo: Undo, status: os.stat_result) -> None:
        path, entry, outside = undo.path, undo.entry, self._paths.outside(undo.path)
        found = describe(outside, status)
        if entry and entry.kind == "unsaved":
            if entry.size and not entry.same_size_and_time(found):
                self._warn(f"{path} has changed and was never saved, so it is not rolled back.")
        elif not undo.is_forced and _has_changed(undo.status, status):
            self.overtaken.add(path)
        elif entry and (entry.kind, entry.target) == (kind_of(status), found.target):
            # Writing to it would change the file under its other names too.
            is_same_link = entry.links > 1 and entry.inode == status.st_ino
            if found.links > 1 and not is_same_link and not self._is_as_saved(outside, entry):
                self._move_aside(undo, path)
        elif found.kind != "directory":
            self._move_aside(undo, path)
        elif entry and os.listdir(outside):
            if undo.is_forced:
                self._move_aside(undo, path)
            else:
                self.overtaken.add(path)
        else:
            try:
                os.rmdir(outside)
                self.changed.add(path)
            except OSError:
                self.not_empty.append(outside)

    def _is_as_saved(self, outside: str, entry: Entry) -> bool:
        with suppress(PermissionError), open(outside, "rb") as file:
            status = os.fstat(file.fileno())
            looks_same = entry.same_size_and_time(found := describe(outside, status))
            if looks_same and found.mode == entry.mode:
                return matching_prefix(self._store, entry, file) == entry.size
        return False

    def _move_aside(self, undo: Undo, path: str) -> None:
        outside = self._paths.outside(path)
        if os.path.islink(outside) or os.path.isfile(outside) or os.path.isdir(outside):
            self._aside.move(path, outside, is_jobs=undo.is_jobs)
        else:
            os.unlink(outside)
        self.changed.add(path)

    def _put_back(self, undo: Undo, entry: Entry) -> None:
        if not self._make_parents(undo, os.path.dirname(undo.path)):
            self.overtaken.add(undo.path)
            return
        outside = self._paths.outside(undo.path)
        status = status_of(outside)
        if status and kind_of(status) != entry.kind:
            self.overtaken.add(undo.path)
        elif entry.kind == "file":
            if not (status and entry.is_unchanged(status)):
                self._put_back_contents(undo, entry, status)
        elif not status:
            self.changed.add(undo.path)
            if entry.kind == "directory":
                os.makedirs(outside, exist_ok=True)
            elif entry.kind == "link":
                os.symlink(entry.target, outside)
            else:
                os.mkfifo(outside)

    def _make_parents(self, undo: Undo, directory: str) -> bool:
        """False if a link or a file is in the way, and is to stay."""
        outside = self._paths.outside(directory)
        if self._paths.resolve(directory) == directory and os.path.isdir(outside):
            return True
        if not self._make_parents(undo, os.path.dirname(directory)):
            return False
        if os.path.lexists(outside):
            if not undo.is_forced:
                return False
            self._move_aside(undo, directory)
        os.makedirs(outside, exist_ok=True)
        return True

    def _put_back_contents(self, undo: Undo, entry: Entry, status: os.stat_result | None) -> None:
        outside, intact = self._paths.outside(undo.path), 0
        if status:
            _grant_access(outside, status, os.R_OK)
            with open(outside, "rb") as file:
                intact = matching_prefix(self._store, entry, file)
                if intact == entry.size == status.st_size:
                    return
                _, end = (
                    self._aside.copy(undo.path, file, intact, is_jobs=undo.is_jobs)
                    if intact < status.st_size
                    else (None, status.st_size)
                )
            _grant_access(outside, status, os.R_OK | os.W_OK)
        # In place, so that the owner and other people's open descriptors stay valid.
        flags = os.O_WRONLY | os.O_NOFOLLOW | (0 if status else os.O_CREAT | os.O_EXCL)
        with open(os.open(outside, flags, 0o600), "wb") as file:
            if status:
                now = os.fstat(file.fileno())
                if not undo.is_forced and (now.st_size != end or _has_changed(undo.status, now)):
                    self.overtaken.add(undo.path)
                    return
                file.truncate(min(entry.size, end))  # At once, before anybody can append.
            self.changed.add(undo.path)
            if entry.blob:
                self._store.write_from(entry.blob, file.fileno(), intact)
            elif intact < entry.size:
                file.writelines(self._file_log.contents(entry))


def _has_changed(before: os.stat_result | None, now: os.stat_result) -> bool:
    if not stat.S_ISREG(now.st_mode):
        return not before
    return not before or (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns)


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
