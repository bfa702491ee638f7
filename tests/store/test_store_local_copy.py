"""A copy of one checkpoint on a node's own disk."""

import errno
import shutil

import pytest

from ckptorch.store import Store, update_copy
from support.store import MIB, flip, load, noise, pack_of, save

SHARED, OLD, NEW = (noise(MIB, seed) for seed in range(3))


@pytest.fixture
def copy(store, directory, tmp_path):
    (path := tmp_path / "copy").mkdir()
    save(store, 1, SHARED)
    save(store, 2, SHARED, OLD)
    update_copy(directory, 2, path, 9 * MIB)
    return path


def test_it_follows_the_newest_checkpoint_and_needs_no_store(store, directory, copy):
    new_pack = pack_of(save(store, 3, SHARED, NEW))
    update_copy(directory, 3, copy, MIB // 2)  # What it drops makes room.
    shutil.rmtree(directory)
    assert load(Store(directory, local_copy=copy), 3) == [SHARED, NEW]
    assert Store(copy).numbers() == [3]
    assert len(list(copy.glob("*.pack"))) == 2 and (copy / new_pack.name).exists()


def test_the_store_makes_up_for_damage_to_it(directory, copy):
    for path in copy.iterdir():
        flip(path)
    assert load(Store(directory, local_copy=copy), 2) == [SHARED, OLD]
    assert not list(directory.glob("*.suspect"))


def test_it_takes_no_more_than_its_room(store, directory, copy):
    save(store, 3, SHARED, OLD, NEW)
    with pytest.raises(OSError) as raised:
        update_copy(directory, 3, copy, MIB // 2)
    assert raised.value.errno == errno.ENOSPC
    assert load(Store(directory, local_copy=copy), 3) == [SHARED, OLD, NEW]
