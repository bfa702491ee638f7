import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptorch.errors import DamagedError
from ckptorch.store import Store
from ckptorch.store.garbage import MAX_INHERITED_PACKS
from support.store import KIB, MIB, disk_usage, flip, load, noise, pack_of, save

KEPT, DROPPED, NEW = noise(MIB, 1), noise(3 * MIB, 2), noise(MIB, 3)


def test_a_mostly_dead_pack_is_compacted_and_an_empty_store_is_empty(store, directory):
    save(store, 1, KEPT, DROPPED)
    save(store, 2, KEPT, NEW)
    store.remove([1])
    assert disk_usage(directory) < 2.05 * MIB
    assert load(store, 2) == [KEPT, NEW]
    store.remove([2])
    assert list(directory.iterdir()) == []


def test_a_mostly_live_pack_is_not_rewritten(store):
    pack = pack_of(save(store, 1, KEPT, DROPPED))
    save(store, 2, DROPPED)
    store.remove([1])
    assert pack.exists()


def test_the_number_of_files_stays_bounded(store, directory):
    parts = [noise(KIB, seed) for seed in range(30)]
    for number in range(1, len(parts) + 1):
        save(store, number, *parts[:number])
        store.remove(store.numbers()[:-2])
        assert len(list(directory.iterdir())) <= MAX_INHERITED_PACKS + 4
    assert load(store, len(parts)) == parts


@pytest.mark.parametrize("healed", [False, True])
def test_losing_the_newest_files_spares_earlier_checkpoints(store, healed):
    first = save(store, 1, KEPT, DROPPED)
    save(store, 2, KEPT)
    if healed:
        flip(pack_of(first), 0)
        with pytest.raises(DamagedError):
            store.verify(2)
    newest = save(store, 3, KEPT, NEW)
    store.remove([1])
    for name in newest.new_files:
        Path(name).unlink()
    assert load(store, 2) == [KEPT]


def test_a_damaged_manifest_neither_blocks_nor_misleads(store, directory):
    flip(Path(save(store, 1, KEPT, DROPPED).new_files[0]))
    save(store, 2, KEPT)
    store.remove([])
    assert store.numbers() == [1, 2]
    with pytest.raises(DamagedError, match=r"00000001\.manifest"):
        store.document(1)
    assert load(store, 2) == [KEPT]
    assert disk_usage(directory) < 1.05 * MIB


@pytest.mark.parametrize("position", [0, -1], ids=["chunk", "index"])
def test_a_damaged_pack_stays_while_it_is_needed(store, position):
    pack = pack_of(save(store, 1, KEPT, DROPPED))
    save(store, 2, KEPT)
    flip(pack, position)
    store.remove([1])
    flip(pack, position)
    assert load(store, 2) == [KEPT]


def test_leftovers_go_and_other_files_stay(store, directory):
    save(store, 1, KEPT)
    (directory / "notes.tmp").touch()
    expected = set(directory.iterdir())
    for name in ("ab.partial", "cd.suspect", ".00000002.manifest.12.tmp"):
        (directory / name).touch()
    store.remove([])
    assert set(directory.iterdir()) == expected


def test_a_reader_follows_chunks_that_moved(store, directory):
    save(store, 1, KEPT, DROPPED)
    save(store, 2, KEPT)
    onlooker = Store(directory)
    onlooker.verify(2)
    store.remove([1])
    assert load(onlooker, 2) == [KEPT]
    assert not list(directory.glob("*.suspect"))


def test_verifying_during_compaction_finds_no_damage(store, directory):
    kept = noise(KIB)
    save(store, 1, kept, noise(8 * KIB, 1))
    save(store, 0, kept)
    store.remove([1])
    done = threading.Event()

    def verify():
        onlooker = Store(directory)
        while not done.is_set():
            onlooker.verify(0)

    with ThreadPoolExecutor(1) as pool:
        verifying = pool.submit(verify)
        try:
            for _ in range(40):
                (pack,) = directory.glob("*.pack")
                pack.with_suffix(".suspect").touch()  # Makes the next collection move its chunks.
                store.remove([])
                assert not pack.exists()
        finally:
            done.set()
        verifying.result()
