import errno
import os
from contextlib import suppress
from pathlib import Path

import pytest

from ckptorch.errors import DamagedError, FormatError
from ckptorch.store import Store, formats, reader
from support.store import MIB, add, blobs, commit, flip, load, noise, pack_of, save, text

DATA = noise(2 * MIB) + text(2 * MIB)

DAMAGE = {
    "raw chunk": flip,
    "compressed chunk": lambda path: flip(path, -20_000),
    "index": lambda path: flip(path, -100),
    "version": lambda path: flip(path, -36),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "lost its start": lambda path: path.write_bytes(path.read_bytes()[10:]),
    "missing": Path.unlink,
}


def write_from(store, tmp_path):
    with open(tmp_path / "partial", "wb") as file:
        store.write_from(blobs(store, 1)[0], file.fileno(), 0)


READS = {
    "verify": lambda store, _: store.verify(1),
    "stream": lambda store, _: load(store, 1),
    "stream beside others": lambda store, _: list(store.stream(blobs(store, 1)[0], share=0.01)),
    "write_from": write_from,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_avoided_and_healed(store, directory, tmp_path, damage, read):
    pack = pack_of(save(store, 1, DATA))
    DAMAGE[damage](pack)
    with pytest.raises(DamagedError, match=pack.name):
        READS[read](store, tmp_path)
    assert not (tmp_path / "out").exists()

    later = Store(directory)
    with later.writer() as writer:
        assert not writer.reuse(blobs(later, 1)[0])
        commit(writer, 2, add(writer, DATA, extends=blobs(later, 1)[0]))
    assert load(store, 2) == load(store, 1) == [DATA]

    later.remove([])
    assert not pack.exists()
    assert not list(directory.glob("*.suspect"))
    assert load(store, 1) == [DATA]


def test_no_byte_of_a_checkpoint_can_change_unnoticed(store, directory, tmp_path):
    stored = save(store, 1, noise(50), b"compressible " * 20)
    for path in map(Path, stored.new_files):
        for position in range(path.stat().st_size):
            flip(path, position)
            try:
                # zstd ignores a few bits of its header. Then the data has to be right.
                assert load(Store(directory), 1) == [noise(50), b"compressible " * 20]
                assert path.suffix == ".pack" and 50 <= position < 60
            except DamagedError as error:
                assert path.name in str(error)
            flip(path, position)


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_a_long_lived_store_notices_a_lost_pack_unprompted(store, damage):
    pack = pack_of(save(store, 1, DATA))
    store.verify(1)
    DAMAGE[damage](pack)
    save(store, 2, DATA)
    assert load(store, 2) == [DATA]


def test_a_pack_lost_during_a_save_fails_the_commit(store):
    pack = pack_of(save(store, 1, DATA))
    with store.writer() as writer:
        blob = add(writer, DATA)
        pack.unlink()
        with pytest.raises(DamagedError, match=pack.name):
            commit(writer, 2, blob)
    assert store.numbers() == [1]


def test_skip_new_reads_just_the_reused_chunks_and_finds_all_their_damage(store):
    parts = [noise(MIB, seed) for seed in range(3)]
    packs = [pack_of(save(store, n, *parts[:n])) for n in (1, 2, 3)]
    flip(packs[2])
    store.verify(3, skip_new=True)
    flip(packs[2])
    flip(packs[0])
    flip(packs[1])
    with pytest.raises(DamagedError):
        store.verify(3, skip_new=True)
    save(store, 4, *parts)
    assert load(store, 4) == parts


def test_damage_is_remembered_on_a_disk_that_takes_no_marker(store, directory, monkeypatch):
    def refuse(_):
        raise OSError(errno.EROFS, "Read-only file system")

    flip(pack_of(save(store, 1, DATA)))
    with monkeypatch.context() as patch, pytest.raises(DamagedError):
        patch.setattr(reader, "create_private", refuse)
        store.verify(1)
    save(store, 2, DATA)
    assert list(directory.glob("*.suspect"))
    assert load(store, 2) == [DATA]


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOMEM])
@pytest.mark.parametrize("module", [reader, formats])
def test_bytes_that_cannot_be_read_are_no_damage(store, monkeypatch, module, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    save(store, 1, DATA)
    with monkeypatch.context() as patch:
        patch.setattr(module, "read_at", fail)
        with pytest.raises(OSError, match=os.strerror(code)):
            store.verify(1)
        with suppress(OSError):
            store.remove([])
    assert load(store, 1) == [DATA]


def test_a_later_format_is_refused_and_left_alone(store, directory, monkeypatch):
    save(store, 1, b"old")
    with monkeypatch.context() as patch:
        patch.setattr(formats, "VERSION", formats.VERSION + 1)
        save(store, 2, b"new")
    files = set(directory.iterdir())
    for action in (lambda: store.document(2), store.writer, lambda: store.remove([])):
        with pytest.raises(FormatError, match="Upgrade"):
            action()
    assert set(directory.iterdir()) == files
