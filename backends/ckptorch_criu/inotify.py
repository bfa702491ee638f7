"""Saves and rebuilds inotify instances, by the paths that their watches are on."""

import ctypes
import fcntl
import os
import re
import struct
import tempfile
import termios
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from msgspec import Struct

from ckptorch.sdk import EngineError

_libc = ctypes.CDLL(None, use_errno=True)
_WATCH = re.compile(r"^inotify wd:(\w+) (ino:\w+ sdev:\w+) mask:(\w+)", re.MULTILINE)
_IN_OPEN, _IN_CLOSE_NOWRITE, _IN_DELETE_SELF, _IN_DONT_FOLLOW = 0x20, 0x10, 0x400, 0x2000000
_SET_NEXT_WATCH = 0x40044900
_EVENT_BYTES = 16
_MOST_PATHS_SEARCHED = 100_000


class Inotify(Struct):
    watches: list[tuple[int, str, int]]
    """The number, path and mask of each."""
    has_unread_events: bool


def has_unread_events(instance: int) -> bool:
    return bool(struct.unpack("i", fcntl.ioctl(instance, termios.FIONREAD, bytes(4)))[0])


class Watches:
    """`root` is the file system as the job sees it. events.c leaves its notes in `notes`."""

    def __init__(self, root: Path, notes: Path, workdir: str) -> None:
        self._root = str(root)
        self._notes = notes
        self._workdir = workdir
        notes.mkdir()

    def save(self, instance: int) -> Inotify:
        watches = _watches(instance)
        missing, paths = {file for _, file, _ in watches}, {}
        probe = _new_instance()
        try:
            # Static programs leave no notes, and a watched folder may have been renamed.
            for path in chain(self._noted(), islice(self._below_workdir(), _MOST_PATHS_SEARCHED)):
                if not missing:
                    break
                if (file := _identify(probe, self._root + path)) in missing:
                    missing.remove(file)
                    paths[file] = path
        finally:
            os.close(probe)
        if missing:
            raise EngineError(
                "the job watches a file with inotify that has been renamed, or that a static "
                "program named, outside its working directory. Keep such files inside"
            )
        saved = [(int(number, 16), paths[file], int(mask, 16)) for number, file, mask in watches]
        return Inotify(sorted(saved), has_unread_events(instance))

    def restore(self, saved: Inotify) -> tuple[int, list[str]]:
        """A new instance, and the paths that are gone."""
        instance, gone = _new_instance(), []
        if saved.has_unread_events:
            _report_overflow(instance)
        for number, path, mask in saved.watches:
            fcntl.ioctl(instance, _SET_NEXT_WATCH, number)
            try:
                _add(instance, self._root + path, mask)
            except FileNotFoundError:
                gone.append(path)
            with suppress(FileExistsError):
                os.symlink(path, self._notes / f"restored-{hash(path):x}")
        return instance, gone

    def _noted(self) -> Iterable[str]:
        for note in self._notes.iterdir():
            if os.path.lexists(self._root + (path := os.readlink(note))):
                yield path
            else:
                note.unlink()

    def _below_workdir(self) -> Iterator[str]:
        yield self._workdir
        for parent, folders, files in os.walk(self._root + self._workdir):
            yield from (f"{parent.removeprefix(self._root)}/{name}" for name in folders + files)


def _identify(probe: int, path: str) -> str:
    """A file's numbers as inotify gives them. On some file systems, `stat` gives others."""
    try:
        number = _add(probe, path, _IN_DELETE_SELF)
    except OSError:
        return ""
    found = _watches(probe)
    _libc.inotify_rm_watch(probe, number)
    return found[0][1] if found else ""


def _watches(instance: int) -> list[tuple[str, str, str]]:
    return _WATCH.findall(Path(f"/proc/self/fdinfo/{instance}").read_text())


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}")
    return result


def _new_instance() -> int:
    return _checked(_libc.inotify_init1(os.O_CLOEXEC))


def _add(instance: int, path: str, mask: int) -> int:
    mask = ctypes.c_int32(mask | _IN_DONT_FOLLOW).value
    return _checked(_libc.inotify_add_watch(instance, os.fsencode(path), mask))


def _report_overflow(instance: int) -> None:
    """Leave only IN_Q_OVERFLOW in the queue, which is how a program learns of lost events."""
    room = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with tempfile.NamedTemporaryFile() as file:
        number = _add(instance, file.name, _IN_OPEN | _IN_CLOSE_NOWRITE)
        for _ in range(room // 2 + 1):
            os.close(os.open(file.name, os.O_RDONLY))
        _libc.inotify_rm_watch(instance, number)
    os.read(instance, room * _EVENT_BYTES)
