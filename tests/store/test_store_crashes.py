"""Cuts `commit` and `remove` at every file-system step: by a kill, a power loss and an error."""

import errno
import itertools
import os
import shutil
import stat
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckptorch.store import Store
from support.store import add, commit, load, noise, save, text

PIECES = [noise(300), noise(3000, 1), text(5000, 2), noise(40_000, 3), b""]
STEPS = ("pwrite", "fsync", "rename", "replace", "unlink")

contents = st.lists(st.integers(0, len(PIECES) - 1), max_size=4)
# Each round saves some pieces, then removes those of the kept checkpoints at these positions.
histories = st.lists(st.tuples(contents, st.sets(st.integers(0, 2))), min_size=2, max_size=4)


@contextmanager
def before_each_step(hook):
    def hooked(name, real):
        def call(*args, **options):
            hook(name, args[0])
            # Syncs are modelled and not made, which keeps the test quick.
            return None if name == "fsync" else real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, hooked(name, getattr(os, name)))
        # Python 3.10's pathlib binds these at import.
        patch.setattr(Path, "unlink", unlink)
        patch.setattr(Path, "replace", lambda path, target: os.replace(path, target))
        yield


def unlink(path, missing_ok=False):
    with suppress(*[FileNotFoundError] * missing_ok):
        os.unlink(path)


class Disk:
    """What a directory may hold after a crash. Only what was synced is sure to be there."""

    def __init__(self, directory):
        self.directory = directory
        self.synced_data = set()
        self.synced_files = {}

    def sync(self, fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            self.synced_files = self.files(synced=True)
        else:
            path = Path(os.readlink(f"/proc/self/fd/{fd}"))
            self.synced_data.add(path.read_bytes())

    def files(self, *, synced):
        files = {path.name: path.read_bytes() for path in self.directory.iterdir()}
        return {n: b"" if synced and d not in self.synced_data else d for n, d in files.items()}

    def outcomes(self):
        """After a kill; then after a power loss, with any subset of the unsynced names."""
        yield self.files(synced=False)
        old, new = self.synced_files, self.files(synced=True)
        unsure = sorted(old.keys() ^ new.keys())
        for count in range(len(unsure) + 1):
            for absent in itertools.combinations(unsure, count):
                yield {name: data for name, data in (old | new).items() if name not in absent}


def check(directory, saved, required):
    """Whatever exists is whole, nothing required is lost, and the store can carry on."""
    store = Store(directory)
    assert set(store.numbers()) >= required
    for _ in range(2):
        for number in store.numbers():
            assert load(store, number) == saved.get(number, PIECES)
        if 99 not in store.numbers():
            save(store, 99, *PIECES)
            store.remove([])
    store.remove(store.numbers())
    assert os.listdir(directory) == []


def play(directory, history, saved, required):
    """Keeps `saved` (all that was begun) and `required` (all that was promised) up to date."""
    store = Store(directory)
    for number, (pieces, positions) in enumerate(history):
        saved[number] = [PIECES[piece] for piece in pieces]
        with store.writer() as writer:
            commit(writer, number, *(add(writer, data) for data in saved[number]))
        required.add(number)
        doomed = {kept for position, kept in enumerate(sorted(required)) if position in positions}
        required -= doomed
        store.remove(doomed)


COMPACTING = [([0, 2, 3], set()), ([0, 1, 2], {0}), ([0], {0})]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(histories)
@example(COMPACTING)
def test_a_crash_at_any_step_loses_nothing(history):
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "store")
        directory.mkdir()
        disk, saved, required, crashes = Disk(directory), {}, set(), set()

        def crash(step=None, target=None):
            for files in disk.outcomes():
                crashes.add((frozenset(files.items()), frozenset(required)))
            if step == "fsync":
                disk.sync(target)

        with before_each_step(crash):
            play(directory, history, saved, required)
        crash()

        with before_each_step(lambda *_: None):
            for files, promised in crashes:
                for path in directory.iterdir():
                    path.unlink()
                for name, data in files:
                    (directory / name).write_bytes(data)
                check(directory, saved, promised)


def test_an_error_at_any_step_loses_nothing(directory):
    for failing in itertools.count():
        steps, saved, required = itertools.count(), {}, set()

        def fail(*_, steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        directory.mkdir(parents=True)
        with before_each_step(fail), suppress(OSError):
            play(directory, COMPACTING, saved, required)
        with before_each_step(lambda *_: None):
            check(directory, saved, required)
        shutil.rmtree(directory)
        if next(steps) <= failing:
            break
    assert failing > 20
