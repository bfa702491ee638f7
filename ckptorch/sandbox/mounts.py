"""Shaping a new mount namespace."""

import os

from ckptorch.sandbox import linux


def pin(path: str) -> str:
    """A name for `path` that still leads there after something is mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def bind(source: str, target: str) -> None:
    linux.mount(source, target, flags=linux.MS_BIND | linux.MS_REC)


def mount_private_proc_and_shm() -> None:
    linux.mount("proc", "/proc", "proc", linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC)
    linux.mount("tmpfs", "/dev/shm", "tmpfs", linux.MS_NOSUID | linux.MS_NODEV)


def make_mount_point(path: str) -> None:
    """Make the directory `path` appear, even where this user may not create it."""
    try:
        os.makedirs(path, exist_ok=True)
    except OSError:
        parent = os.path.dirname(path)
        while not os.path.isdir(parent):
            parent = os.path.dirname(parent)
        if parent == "/":
            raise
        _replace_with_copy_in_memory(parent)
        os.makedirs(path)
        # Otherwise a file that the job put here would vanish unnoticed.
        flags = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY
        linux.mount("none", parent, flags=flags)


def _replace_with_copy_in_memory(directory: str) -> None:
    entries = list(os.scandir(pin(directory)))
    linux.mount("tmpfs", directory, "tmpfs", options="mode=755")
    for entry in entries:
        target = os.path.join(directory, entry.name)
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), target)
            continue
        if entry.is_dir():
            os.mkdir(target)
        else:
            os.mknod(target)
        bind(entry.path, target)
