"""What this process may use of its node: cores, memory and disk."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROC = Path("/proc/self")

# (limit, usage, prefix of the subtree's counters in memory.stat). Past memory.high the kernel
# throttles the whole cgroup, so that is a limit too.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class _Mount(NamedTuple):
    root: PurePosixPath
    point: Path
    kind: str
    options: list[str]


def usable_cores() -> int:
    """The cores that the affinity mask and every cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The other cgroup version, or "max".
                quota, period = (int(w) for n in names for w in (group / n).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def memory_headroom() -> int:
    """Bytes left under the tightest cgroup limit or in RAM. Clean file cache counts as free."""
    headroom = int(psutil.virtual_memory().available)
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # The other cgroup version, or "max".
                limit = int((group / limit_file).read_text())
                usage = int((group / usage_file).read_text())
                headroom = min(headroom, limit - usage + _clean_cache(group, prefix))
    return max(headroom, 0)


def is_memory_backed(path: Path) -> bool:
    """Whether files at `path`, which need not exist yet, take up memory and not disk."""
    target = _nearest_existing(path)
    holders = [mount for mount in _mounts() if target.is_relative_to(mount.point)]
    # The last of several mounts on one point is visible, and the stable sort keeps it last.
    holders.sort(key=lambda mount: len(mount.point.parts))
    return bool(holders) and holders[-1].kind in ("tmpfs", "ramfs", "devtmpfs")


def free_bytes(path: Path) -> int:
    """The room on the file system of `path`, which need not exist yet. Quotas are not seen."""
    stats = os.statvfs(_nearest_existing(path))
    return stats.f_bavail * stats.f_frsize


def _nearest_existing(path: Path) -> Path:
    resolved = Path(path).resolve()
    return next(each for each in (resolved, *resolved.parents) if os.path.exists(each))


def _clean_cache(group: Path, prefix: str) -> int:
    try:
        words = (group / "memory.stat").read_text().split()
    except OSError:
        return 0
    stats = dict(zip(words[::2], words[1::2], strict=True))

    def total(*names: str) -> int:
        return sum(int(stats.get(prefix + name, 0)) for name in names)

    unwritten = total("dirty", "writeback", "file_dirty", "file_writeback")
    return max(total("active_file", "inactive_file") - unwritten, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroup and its visible ancestors, in either version."""
    mounts = _mounts()
    for line in _proc_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        member = PurePosixPath(path)
        for mount in mounts:
            if controllers:
                relevant = controller in controllers.split(",") and controller in mount.options
            else:
                relevant = mount.kind == "cgroup2"
            if relevant and member.is_relative_to(mount.root):
                inside = member.relative_to(mount.root)
                yield from (mount.point / each for each in (inside, *inside.parents))


def _mounts() -> list[_Mount]:
    mounts = []
    for line in _proc_lines("mountinfo"):
        place, _, source = line.partition(" - ")
        root, point = (_unescape(field) for field in place.split(" ")[3:5])
        kind, *_, options = source.split(" ")
        mounts.append(_Mount(PurePosixPath(root), Path(point), kind, options.split(",")))
    return mounts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _proc_lines(name: str) -> list[str]:
    try:
        return os.fsdecode((_PROC / name).read_bytes()).split("\n")[:-1]
    except OSError:
        return []
