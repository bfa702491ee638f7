"""What the runtime calls to track, save and roll back a job's files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path

from msgspec.structs import replace

from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap, is_within
from ckptorch.errors import ConflictError
from ckptorch.files.aside import Aside
from ckptorch.files.change_log import RUN, ChangeLog, Use, mark_of
from ckptorch.files.claims import Claims
from ckptorch.files.decision import Choice
from ckptorch.files.file_log import FileLog
from ckptorch.files.notices import Notices
from ckptorch.files.plan import Planner, Step, Target
from ckptorch.files.rollback import Rollback, matching_prefix
from ckptorch.files.snapshot import Files, Snapshot, status_of
from ckptorch.files.tracking import LARGEST_ORIGINAL, Mailbox, Tracker
from ckptorch.spec.model import CheckpointPolicy
from ckptorch.store import Store, Writer

_MOST_NAMED = 5


@dataclass
class Touched:
    """What a rollback did, by the paths that the files have now."""

    undone: list[str] = field(default_factory=list)
    unattributed: list[str] = field(default_factory=list)
    """Those of `undone` for which no record says who had changed them."""
    kept: list[str] = field(default_factory=list)
    """Somebody else has changed these."""
    aside: Path | None = None
    not_empty: list[str] = field(default_factory=list)
    """Directories that the job had made, and that stay for the sake of somebody else's files."""


class FileKeeper:
    """Whatever lies in the `private` directories is the job's, without being announced.

    `pids` lists the job's processes. Call `plan` and `roll_back` before they start, `watch` once
    they run, and `close` once they are gone.
    """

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
        pids: Callable[[], Iterable[int]],
        has_neighbours: bool = True,
    ) -> None:
        self._neighbours_of = directory if has_neighbours else None
        self._directory = directory
        self._seen_directory = paths.inside(os.path.realpath(directory))
        self._store = store
        self._paths = paths
        self._workdir = workdir
        self._private = private
        self._globs = policy.files
        self._warn = warn
        self._file_log = FileLog(directory)
        self._change_log = ChangeLog(directory)
        self._tracker = Tracker(
            self._file_log,
            paths,
            directory=self._seen_directory,
            workdir=workdir,
            exempt=exempt,
            ignore=policy.ignore,
            warn=warn,
        )
        epoch = mailbox.with_name("epoch")
        self._claims = Claims(self._change_log, self._tracker, paths, epoch, pids, self._is_own)
        self._mailbox = Mailbox(mailbox, self._claims.handle)
        self._scratch = mailbox.parent
        self._previous: Files = {}
        self._rewritten: set[str] = set()
        self._tails: list[tuple[str, Path, int]] = []
        self._is_tracking = False

    @property
    def writes_unannounced(self) -> bool:
        return self._claims.writes_unannounced

    def check(self) -> None:
        self._mailbox.check()

    def watch(self) -> None:
        self._put_back_tails()
        self._claims.set_paused(False)

    def look(self) -> None:
        """Note now which files the job has finished with. This also happens by itself."""
        self._claims.take_notices()
        self._claims.look()

    def close(self, *, has_run: bool = True) -> None:
        """`has_run` is false if the job has been frozen ever since the last `capture`."""
        self._mailbox.close()
        self._claims.end()
        if self._is_tracking:
            with suppress(OSError):  # The claims then stay, as after a lost node.
                if self._change_log.is_taken_over():
                    return
                self._put_back_tails()
                self._claims.take_notices()
                if has_run:
                    self._enter_matches()
                self._claims.release_all(has_run=has_run)
                self._discard_notices()

    # Saving

    @contextmanager
    def new_snapshot(self) -> Iterator[Snapshot]:
        """Enter this before the job is frozen. Call `watch` if it runs on."""
        self._claims.set_paused(True)
        with suppress(OSError):  # This only shortens the pause.
            self._claims.take_notices()
        with Snapshot(self._paths, self._previous, self._rewritten) as snapshot:
            yield snapshot

    def capture(self, snapshot: Snapshot, writer: Writer, open_files: OpenFiles) -> None:
        """The job must be frozen."""
        self._mailbox.drain()
        self._claims.take_notices()
        if open_files.untracked and not self._globs:
            self._warn(
                f"{min(open_files.untracked)} was started without the job's LD_PRELOAD, so only "
                "the files that it has open at a checkpoint are rolled back. Add to that variable "
                "instead of replacing it, or list the program's outputs in checkpoint.files."
            )
        self._enter_matches()
        # A static program announces nothing, so its files are found by being open.
        outside, is_entered = self._paths.outside, self._tracker.is_entered
        new = [p for p in open_files.written if not is_entered(p) and os.path.isfile(outside(p))]
        self._tracker.note_unknown(new)
        self._claims.claim(filter(is_entered, new), None, is_late=True)
        snapshot.at = self._claims.note_checkpoint(open_files)
        origins = self._tracker.origins()
        private = [path for directory in self._private for path in self._paths.walk(directory)]
        snapshot.capture(writer, dict.fromkeys([*origins, *private]), origins, open_files)
        inputs = open_files.read - open_files.code - snapshot.files.keys()
        snapshot.capture_inputs(writer, filter(self._is_users_input, inputs))

    def remember(self, files: Files) -> None:
        """The next snapshot reads only what has changed since these were saved."""
        self._previous = files

    def drop_contents(self, checkpoints: Iterable[Target]) -> None:
        """Free the first contents that none of these needs. The job must never start anew."""
        if self._file_log.has_contents() and (kept := list(checkpoints)):
            saved_by_all = set(kept[0].files).intersection(*(each.files for each in kept))
            self._tracker.drop_contents(saved_by_all, [each.at for each in kept])

    # Rolling back

    def plan(
        self, target: Target, choice: Choice | None = None, *, sandbox: bool = False
    ) -> list[Step]:
        """Raises `ConflictError`, having changed nothing, if the user has to choose.

        Otherwise the plan goes into changes.log, so that a killed rollback's traces are not taken
        for somebody else's.
        """
        for notices in Notices.left_in(self._directory, self._paths):
            self._claims.recover(notices, target.at)
        in_force = {*target.globs, *self._file_log.globs.intersection(self._globs)}
        matches = dict.fromkeys(filter(self._tracker.covers, self._matching(in_force)))
        self._repair_file_log(target.files)
        saved = {path: was for path, was in target.files.items() if self._is_ours(path)}
        planner = Planner(
            paths=self._paths,
            store=self._store,
            file_log=self._file_log,
            change_log=self._change_log,
            workdir=self._workdir,
            is_own=self._is_own,
            target=target,
            choice=choice,
            sandbox=sandbox,
        )
        steps = planner.plan(matches | self._tracker.origins() | saved, self._neighbours_of)
        if stuck := [self._paths.outside(s.use.path) for s in steps if s.verdict == "conflict"]:
            raise ConflictError(_explain_conflicts(stuck, choice), stuck)
        now = self._change_log.now(after=target.at)
        run = Use(RUN, claims=frozenset({"write", "entry"}), claimed_at=now)
        uses = (_planned(step, target, now) for step in self._tracked(steps, target))
        self._change_log.record([*uses, run])
        self._discard_notices()
        notices = Notices(self._directory, now, self._paths)
        notices.offer(self._scratch)
        self._claims.begin(target.at, notices)
        return steps

    def roll_back(self, target: Target, steps: Sequence[Step]) -> Touched:
        aside = Aside(self._directory)
        rollback = Rollback(self._paths, self._store, self._file_log, aside, self._warn)
        rollback.apply([step.undo for step in steps if step.undo])
        for step in steps:
            if step.path in rollback.overtaken:
                step.author, step.verdict = "both", "keep mixed"
            if step.verdict == "keep mixed" or (step.verdict == "keep" and step.hold == "append"):
                self._keep_copy(step, target, aside)
        aside.write_list()
        self._settle(target, steps)
        self._claim_for_start(target, steps)
        self.remember(target.files)
        self._is_tracking = True

        def named(chosen: Iterable[Step]) -> list[str]:
            return [self._paths.outside(s.path) for s in chosen if not self._is_own(s.path)]

        undone = [step for step in steps if step.path in rollback.changed and step.undo]
        if mixed := named(s for s in steps if s.verdict == "keep mixed" and s.author == "both"):
            self._warn(
                f"Both this job and somebody else have changed {_listed(mixed)}. That was not "
                "rolled back, so some of the job's lines may be repeated there."
            )
        return Touched(
            undone=named(undone),
            unattributed=named(s for s in undone if s.author == "unknown" and s.status),
            kept=named(step for step in steps if step.verdict.startswith("keep")),
            aside=aside.folder if aside.displaced else None,
            not_empty=rollback.not_empty,
        )

    def _discard_notices(self) -> None:
        for notices in Notices.left_in(self._directory, self._paths):
            notices.discard()

    def _tracked(self, steps: Sequence[Step], target: Target) -> Iterator[Step]:
        for step in steps:
            if not self._is_own(step.use.path) and step.use.path not in target.inputs:
                yield step

    def _keep_copy(self, step: Step, target: Target, aside: Aside) -> None:
        """As the job repeats its work, it may overwrite what came after that work the first time.

        DMTCP also cuts an open file back to its saved size, in processes from the first release.
        """
        outside, may_be_cut = (
            self._paths.outside(step.path),
            step.hold and target.writes_unannounced,
        )
        if (step.verdict == "keep" and not may_be_cut) or not os.path.isfile(outside):
            return
        with suppress(PermissionError), open(outside, "rb") as file:
            start = matching_prefix(self._store, step.entry, file)
            if 0 < os.fstat(file.fileno()).st_size - start <= LARGEST_ORIGINAL:
                copy, end = aside.copy(step.path, file, start, is_jobs=False)
                if may_be_cut and step.entry and start == step.entry.size:
                    self._tails.append((outside, copy, end))

    def _put_back_tails(self) -> None:
        while self._tails:
            path, copy, size = self._tails.pop()
            if (status := status_of(path)) and status.st_size < size:
                with open(path, "ab") as file:
                    file.write(copy.read_bytes())

    def _settle(self, target: Target, steps: Sequence[Step]) -> None:
        now, uses = self._change_log.now(), self._change_log.uses
        for step in self._tracked(steps, target):
            if step.undo:
                outside, use = self._paths.outside(step.path), uses[step.use.path]
                left = mark_of(outside, status_of(outside))
                use = replace(use, left=left, claims=frozenset(), job_at=now, settled_for=target.at)
                self._change_log.note(
                    [use if step.verdict == "undo" else replace(use, others_at=now)]
                )
        self._change_log.record()

    def _claim_for_start(self, target: Target, steps: Sequence[Step]) -> None:
        """The job will not announce what it has open already."""
        tracker, claims = self._tracker, self._claims
        held = {
            s.path: s.hold for s in self._tracked(steps, target) if s.hold not in (None, "read")
        }
        held = {self._paths.resolve(path): hold for path, hold in held.items()}
        tracker.note_before_change(held)
        claims.writes_unannounced = target.writes_unannounced
        for path in filter(tracker.is_entered, held):
            claims.claim([path], "append" if held[path] == "append" else "write")
        matches, uses = self._matching(self._globs), self._change_log.uses
        tracker.note_before_change(matches, any_size=True)
        self._file_log.add_globs(self._globs)
        unwatched = [
            path
            for path in tracker.origins()
            if target.writes_unannounced or (path in uses and uses[path].is_unwatched)
        ]
        claims.claim([*unwatched, *filter(tracker.is_entered, matches)], None)

    def _enter_matches(self) -> None:
        """What the globs match for the first time has been created since the job was started."""
        matches = self._matching(self._globs)
        self._tracker.note_created(matches)
        self._claims.claim(filter(self._tracker.is_entered, matches), None, is_late=True)

    def _repair_file_log(self, files: Files) -> None:
        """The job may not announce these again, even if their lines in files.log are lost."""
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

    def _is_own(self, path: str) -> bool:
        directory = self._seen_directory
        is_in_directory = is_within(path, directory) and not is_within(self._workdir, directory)
        return is_in_directory or self._is_private(path)

    def _is_ours(self, path: str) -> bool:
        return self._is_private(path) or self._tracker.covers(path)

    def _is_users_input(self, path: str) -> bool:
        """The system's files differ from node to node, and are no business of the user's."""
        if self._is_own(path) or is_within(path, "/dev") or not self._tracker.covers(path):
            return False
        status = status_of(self._paths.outside(path))
        is_users = status is not None and status.st_uid == os.geteuid() != 0
        return is_users or is_within(path, self._workdir)


def _planned(step: Step, target: Target, now: int) -> Use:
    """A path's record once its verdict is known, and before anything is done about it."""
    use = step.use
    if step.undo:
        others_at = min(use.others_at, target.at) if step.undo.is_forced else use.others_at
        is_shared = use.is_shared and not step.undo.is_forced
        use = replace(use, left=step.mark, others_at=others_at, is_shared=is_shared)
        return replace(use, claims=frozenset({"rollback"}), claimed_at=now)
    if step.author in ("others", "both") or (step.author != "nobody" and step.verdict == "leave"):
        use = replace(use, others_at=now)
    if step.author not in ("nobody", "others"):
        use = replace(use, job_at=now, settled_for=target.at)
    return replace(use, left=step.mark, claims=frozenset())


def _listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(paths[:_MOST_NAMED]) + more


def _explain_conflicts(paths: Sequence[str], choice: Choice | None) -> str:
    cause = f"Somebody else has changed {_listed(paths)}, which the job needs as it left it."
    if choice:
        return (
            f"{cause} `--files {choice}` cannot settle that, since the job could not open what "
            "would be there. Put a file there again, and resume the job."
        )
    return (
        f"{cause} Nothing was touched. Resume the job with `--files keep` to go on with the files "
        "as they are, or with `--files roll-back` to set them aside and use the saved ones."
    )
