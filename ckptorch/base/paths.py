"""Paths as the job knows them, and where they are found from outside its container."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_MOST_LINKS = 40


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


class PathMap:
    """`moved` maps directories, by the name that the job knows, to where they are now."""

    def __init__(self, moved: Mapping[str, str]) -> None:
        self._outward = sorted(moved.items(), reverse=True)  # The longest prefix first.
        self._inward = sorted(((now, known) for known, now in moved.items()), reverse=True)

    def outside(self, path: str) -> str:
        return _translate(path, self._outward)

    def inside(self, path: str) -> str:
        return _translate(path, self._inward)

    def resolve(self, path: str) -> str:
        """The job's name for `path` without symbolic links."""
        outside = self.outside(path)
        if is_within(outside, "/proc"):  # realpath would leave the container by /proc/PID/root.
            return os.path.normpath(path)
        return self.inside(os.path.realpath(outside))

    def resolve_parent(self, path: str) -> str:
        parent, name = os.path.split(path.rstrip("/"))
        if name in ("", ".", ".."):
            return self.resolve(path)
        return os.path.join(self.resolve(parent), name)

    def is_descriptor(self, path: str) -> bool:
        """Whether links lead from `path` into /proc, where each process finds its own files."""
        outside = self.outside(path)
        with suppress(OSError):  # It is no link.
            for _ in range(_MOST_LINKS):
                parent = os.path.realpath(os.path.dirname(outside))
                if is_within(parent, "/proc"):
                    return True
                outside = os.path.join(parent, os.readlink(outside))
        return False

    def walk(self, directory: str) -> Iterator[str]:
        """Everything below `directory`, following no link and entering no other mount."""
        try:
            outside = self.outside(directory)
            device, entries = os.stat(outside).st_dev, list(os.scandir(outside))
        except OSError:
            return
        for entry in entries:
            path = os.path.join(directory, entry.name)
            if not entry.is_dir(follow_symlinks=False):
                yield path
                continue
            with suppress(FileNotFoundError):
                if entry.stat().st_dev == device:
                    yield path
                    yield from self.walk(path)


def _translate(path: str, prefixes: list[tuple[str, str]]) -> str:
    for old, new in prefixes:
        if is_within(path, old):
            return new + path[len(old) :]
    return path


def remove_tree(path: Path) -> None:
    """Remove a directory of ours, even where it holds read-only ones."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, directories, _ in os.walk(path):
            for directory in (os.path.join(parent, name) for name in directories):
                if not os.path.islink(directory):
                    with suppress(OSError):
                        os.chmod(directory, 0o700)
        shutil.rmtree(path, ignore_errors=True)


def empty_directory(directory: Path) -> None:
    for path in directory.iterdir():
        if path.is_dir():
            remove_tree(path)
        else:
            path.unlink()
