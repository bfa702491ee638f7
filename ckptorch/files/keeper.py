"""What the runtime calls to track, save and roll back a job's files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path

from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap, is_within
from ckptorch.files.file_log import FileLog
from ckptorch.files.rollback import Rollback
from ckptorch.files.snapshot import Entry, Files, Snapshot
from ckptorch.files.tracking import Mailbox, Tracker
from ckptorch.spec.model import CheckpointPolicy
from ckptorch.store import Store, Writer


class FileKeeper:
    """Whatever lies in the `private` directories is the job's, without being announced."""

    def __init__(
        self,
        *,
        directory: Path,
        mailbox: Path,
        store: Store,
        paths: PathMap,
        workdir: str,
        private: Sequence[str],
        exempt: Sequence[str],
        policy: CheckpointPolicy,
        warn: Callable[[str], None],
    ) -> None:
        self._rolled_back = directory / "rolled-back"
        self._store = store
        self._paths = paths
        self._private = private
        self._globs = policy.files
        self._warn = warn
        self._file_log = FileLog(directory)
        self._tracker = Tracker(
            self._file_log,
            paths,
            directory=paths.inside(os.path.realpath(directory)),
            workdir=workdir,
            exempt=exempt,
            ignore=policy.ignore,
            warn=warn,
        )
        self._mailbox = Mailbox(mailbox, self._tracker.handle)
        self._previous: Files = {}
        self._rewritten: set[str] = set()

    def check(self) -> None:
        self._mailbox.check()

    def close(self) -> None:
        self._mailbox.close()

    def new_snapshot(self) -> Snapshot:
        return Snapshot(self._paths, self._previous, self._rewritten)

    def capture(self, snapshot: Snapshot, writer: Writer, open_files: OpenFiles) -> None:
        """The job must be frozen."""
        self._mailbox.drain()
        if open_files.untracked and not self._globs:
            self._warn(
                f"{min(open_files.untracked)} was started without the job's LD_PRELOAD, so only "
                "the files that it has open at a checkpoint are rolled back. Add to that variable "
                "instead of replacing it, or list the program's outputs in checkpoint.files."
            )
        self._tracker.note_created(self._matching(self._globs))
        # A static program announces nothing, so its files are found by being open.
        outside = self._paths.outside
        self._tracker.note_unknown(p for p in open_files.written if os.path.isfile(outside(p)))
        origins = self._tracker.origins()
        private = [path for directory in self._private for path in self._paths.walk(directory)]
        snapshot.capture(writer, dict.fromkeys([*origins, *private]), origins, open_files)

    def remember(self, files: Files) -> None:
        """The next snapshot reads only what has changed since these were saved."""
        self._previous = files

    def roll_back(
        self, files: Files, globs: Sequence[str] = (), *, undisturbed: bool = False
    ) -> Path | None:
        """Go back to a checkpoint's `files` and `globs`, or with none to before the job began.

        `undisturbed` says that the job has not run since. Returns where displaced data was kept.
        """
        in_force = {*globs, *self._file_log.globs.intersection(self._globs)}
        self._tracker.note_created(self._matching(in_force))
        self._repair_file_log(files)
        origins = self._tracker.origins()
        wanted = origins | {path: was for path, was in files.items() if self._is_ours(path)}
        if undisturbed:
            wanted = {
                path: was for path, was in wanted.items() if _changed_by_job(path, was, origins)
            }
        taken = [int(path.name) for path in self._rolled_back.glob("*") if path.name.isdigit()]
        aside = self._rolled_back / str(max(taken, default=0) + 1)
        rollback = Rollback(self._paths, self._store, self._file_log, aside, self._warn)
        rollback.apply(wanted)
        self._tracker.note_before_change(self._matching(self._globs), any_size=True)
        self._file_log.add_globs(self._globs)
        self.remember(files)
        return aside if rollback.displaced else None

    def _repair_file_log(self, files: Files) -> None:
        """The job will not announce these again, even if their lines in files.log are lost."""
        announced = filter(self._tracker.covers, filterfalse(self._is_private, files))
        if lost := [path for path in announced if path not in self._file_log.origins]:
            self._tracker.note_unknown(lost)
            self._warn(
                f"{self._file_log.path} has lost lines, so files that the job first changed after "
                "this checkpoint may not be rolled back. Look for repeats in its newest outputs."
            )

    def _matching(self, globs: Iterable[str]) -> list[str]:
        return self._tracker.matching(globs, self._private)

    def _is_private(self, path: str) -> bool:
        return any(is_within(path, directory) for directory in self._private)

    def _is_ours(self, path: str) -> bool:
        return self._is_private(path) or self._tracker.covers(path)


def _changed_by_job(path: str, entry: Entry | None, origins: Mapping[str, Entry | None]) -> bool:
    """False for a lock file that came and went, or a database that was opened and only read:
    whatever has happened to those since was somebody else's doing."""
    if path not in origins:
        return True
    origin = origins[path]
    if entry and origin:
        return entry.held or entry.kind != "file" or not entry.same_size_and_time(origin)
    return bool(entry or origin)
