"""Decides which paths are the job's own, and enters them in the ledger before they change."""

import fnmatch
import functools
import glob
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from ckptorch.base.paths import PathMap, is_within
from ckptorch.base.units import format_size
from ckptorch.files.entry import Entry, describe, status_of
from ckptorch.files.ledger import Ledger
from ckptorch.files.mailbox import Announcement

# Data sets are often opened for writing and only read. Copying one would stall the job.
LARGEST_ORIGINAL = 4 << 30

# Python replaces these atomically, checks them itself, and shares them between jobs.
_CACHES = ("*/__pycache__", "*/__pycache__/*")

_WILDCARD = re.compile(r"[*?[]")
_STORE_OR_SCRATCH = re.compile(r"ckptorch-[0-9a-f]{12}")


class Tracker:
    """`exempt` are directories never to track; `ignore` are globs relative to `workdir`, which do
    not reach into the job's own `directory`."""

    def __init__(
        self,
        ledger: Ledger,
        paths: PathMap,
        *,
        directory: str,
        workdir: str,
        exempt: Sequence[str],
        ignore: Sequence[str],
        warn: Callable[[str], None],
    ) -> None:
        self._ledger = ledger
        self._paths = paths
        self._directory = directory
        self._workdir = workdir
        self._exempt = ("/proc", "/sys", *exempt)
        ignored = [form for pattern in ignore for form in self._absolute_forms(pattern)]
        self._ignored = (*_CACHES, *ignored, *(f"{pattern}/*" for pattern in ignored))
        self._warn = warn
        self._turn = threading.Lock()

    def origins(self) -> dict[str, Entry | None]:
        with self._turn:
            return {path: was for path, was in self._ledger.origins.items() if self.covers(path)}

    def covers(self, path: str) -> bool:
        if any(is_within(path, directory) for directory in self._exempt):
            return False
        if os.path.dirname(path) == self._directory:
            return True
        return not any(fnmatch.fnmatchcase(path, pattern) for pattern in self._ignored)

    def handle(self, announcement: Announcement) -> None:
        if announcement.kind == "content" and self._paths.is_descriptor(announcement.path):
            return
        follow = (
            self._paths.resolve if announcement.kind == "content" else self._paths.resolve_parent
        )
        path = follow(announcement.path)
        if announcement.kind == "created":
            self.note_created([path])
        elif announcement.kind == "rename":
            target = follow(announcement.target)
            moving = [path, *self._paths.walk(path)]
            self.note_before_change([*moving, *(target + each[len(path) :] for each in moving)])
        elif self._may_change(path, in_place=announcement.kind == "content"):
            self.note_before_change([path])

    def note_before_change(self, paths: Iterable[str], *, any_size: bool = False) -> None:
        self._note(paths, lambda path: self._copy_original(path, any_size))

    def note_created(self, paths: Iterable[str]) -> None:
        self._note(paths, lambda _: None)

    def note_found_open(self, paths: Iterable[str]) -> None:
        """For programs that announce nothing, such as static ones. Their past is unknown."""
        regular = (path for path in paths if os.path.isfile(self._paths.outside(path)))
        self.note_unknown(regular)

    def note_unknown(self, paths: Iterable[str]) -> None:
        self._note(paths, lambda _: Entry("unsaved"))

    def matching(self, patterns: Iterable[str], own: Sequence[str]) -> list[str]:
        """The paths that globs match, with all that lies in matched directories.

        The records and checkpoints of jobs are left out, but for the directories in `own`.
        """

        @functools.cache
        def is_record(directory: str) -> bool:
            if directory in own or is_within(self._workdir, directory):
                return False
            return _holds_records(self._paths.outside(directory)) or is_record(
                os.path.dirname(directory)
            )

        found = []
        workdir = self._paths.outside(self._workdir)
        for pattern in patterns:
            for match in glob.glob(pattern, root_dir=workdir, recursive=True):
                path = self._paths.resolve(self._paths.inside(os.path.join(workdir, match)))
                found += [path, *self._paths.walk(path)]
        return [path for path in found if not is_record(path)]

    def _absolute_forms(self, pattern: str) -> set[str]:
        """As written, and with links resolved, as they are in the paths that it is to match."""
        wildcard = _WILDCARD.search(pattern)
        cut = pattern.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(pattern)
        fixed = os.path.join(self._workdir, pattern[:cut])
        return {
            os.path.normpath(os.path.join(glob.escape(start), pattern[cut:]))
            for start in (fixed, self._paths.resolve(fixed))
        }

    def _note(self, paths: Iterable[str], origin: Callable[[str], Entry | None]) -> None:
        with self._turn:
            new = [p for p in dict.fromkeys(paths) if p not in self._ledger.origins]
            self._ledger.add({path: origin(path) for path in new if self.covers(path)})

    def _may_change(self, path: str, *, in_place: bool) -> bool:
        outside = self._paths.outside(path)
        if in_place and os.path.exists(outside):
            return os.path.isfile(outside) and os.access(outside, os.W_OK)
        return os.access(os.path.dirname(outside), os.W_OK | os.X_OK)

    def _copy_original(self, path: str, any_size: bool) -> Entry | None:
        outside = self._paths.outside(path)
        try:
            if self._paths.resolve_parent(path) != path or not (status := status_of(outside)):
                return None
            entry = describe(outside, status)
            if entry.kind != "file":
                return entry
            if any_size or entry.size <= LARGEST_ORIGINAL:
                return self._ledger.keep_contents(outside, entry)
        except FileNotFoundError:
            return None
        self._warn(
            f"The job may change {path}, which at {format_size(entry.size)} is too large to copy "
            "first. If it does, list the file in checkpoint.files; if not, in checkpoint.ignore."
        )
        return replace(entry, kind="unsaved")


def _holds_records(directory: str) -> bool:
    if _STORE_OR_SCRATCH.fullmatch(os.path.basename(directory)):
        return True
    return all(os.path.exists(f"{directory}/{name}") for name in ("job.json", "journal.log"))
