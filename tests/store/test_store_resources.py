"""Full disks, slow disks and scarce memory."""

import errno
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from ckptorch.base import host
from ckptorch.errors import DamagedError
from ckptorch.store import Store, pack
from ckptorch.store import writer as writer_module
from support.store import MIB, add, commit, disk_usage, load, noise, save, text


def fill_disk(monkeypatch, module, after, code=errno.ENOSPC):
    write_at = module.write_at

    def limited(fd, data, offset):
        if offset + len(data) > after:
            raise OSError(code, os.strerror(code))
        write_at(fd, data, offset)

    monkeypatch.setattr(module, "write_at", limited)


@pytest.fixture
def no_staging_memory(monkeypatch):
    monkeypatch.setattr(writer_module, "_MEMORY_BYTES", 0)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("make", [noise, text])
def test_a_full_disk_leaves_nothing_behind(store, directory, tmp_path, monkeypatch, make, code):
    save(store, 1, b"safe")
    before = set(tmp_path.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        fill_disk(patch, pack, MIB, code)
        save(store, 2, make(6 * MIB))
    assert caught.value.errno == code
    assert set(tmp_path.rglob("*")) == before
    save(store, 2, make(6 * MIB))
    assert load(store, 2) == [make(6 * MIB)]


def test_a_writer_that_lost_a_chunk_cannot_commit(store, monkeypatch):
    with store.writer() as writer:
        with monkeypatch.context() as patch, pytest.raises(OSError):
            fill_disk(patch, pack, 0)
            add(writer, noise(MIB))
        with pytest.raises(OSError):
            commit(writer, 1)
    assert store.numbers() == []


def test_a_failed_write_back_fails_the_checkpoint(store, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(pack, "_SYNC_STEP", MIB)
    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(OSError, match="Input/output"):
        save(store, 1, noise(3 * MIB))
    assert store.numbers() == []


def test_garbage_collection_frees_what_it_can_on_a_full_disk(store, directory, monkeypatch):
    save(store, 1, noise(MIB), noise(MIB, 1))
    save(store, 2, noise(3 * MIB, 2))
    save(store, 3, noise(MIB))
    fill_disk(monkeypatch, pack, 0)
    store.remove([1, 2])
    assert disk_usage(directory) < 2.05 * MIB
    assert load(store, 3) == [noise(MIB)]


def packed_during_pause(store, directory, data):
    with store.writer() as writer:
        blob = add(writer, data)
        packed = disk_usage(directory) if directory.exists() else 0
        commit(writer, 1, blob)
    assert load(store, 1) == [data]
    return packed


@pytest.mark.usefixtures("no_staging_memory")
class TestStaging:
    def test_only_compression_waits_for_the_commit(self, store, directory, tmp_path):
        packed = packed_during_pause(store, directory, noise(4 * MIB) + text(4 * MIB))
        assert 3.5 * MIB < packed < 4.5 * MIB
        assert list((tmp_path / "staging").iterdir()) == []

    def test_a_full_staging_disk_means_compressing_at_once(self, store, directory, monkeypatch):
        fill_disk(monkeypatch, writer_module, MIB)
        assert MIB < packed_during_pause(store, directory, text(4 * MIB)) < 2 * MIB

    def test_an_unusable_staging_directory_is_done_without(self, directory, tmp_path):
        (tmp_path / "file").touch()
        store = Store(directory, staging=tmp_path / "file" / "staging")
        assert packed_during_pause(store, directory, text(MIB)) > 0

    def test_tmpfs_is_filled_only_within_the_memory_limit(self, store, directory, monkeypatch):
        monkeypatch.setattr(host, "is_memory_backed", lambda _: True)
        monkeypatch.setattr(host, "memory_headroom", lambda: 4 * MIB)
        assert MIB < packed_during_pause(store, directory, text(4 * MIB)) < 2 * MIB

    def test_a_slow_directory_is_written_after_the_pause(self, directory, tmp_path, monkeypatch):
        write_at = pack.write_at

        def slow_at_first(fd, data, offset):
            time.sleep(0 if offset else 0.2)
            write_at(fd, data, offset)

        monkeypatch.setattr(pack, "write_at", slow_at_first)
        monkeypatch.setattr(host, "usable_cores", lambda: 2)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as local:
            if os.stat(local).st_dev == tmp_path.stat().st_dev:
                pytest.skip("needs two file systems")
            store = Store(directory, staging=Path(local))
            assert packed_during_pause(store, directory, noise(6 * MIB)) <= MIB

    def test_damage_in_staging_is_never_committed(self, store, monkeypatch):
        monkeypatch.setattr(writer_module, "read_at", lambda _fd, size, _offset: bytes(size))
        with pytest.raises(DamagedError, match="staged"):
            save(store, 1, text(MIB))
        assert store.numbers() == []


MEASURE_GROWTH = """
import sys
from pathlib import Path
from ckptorch.base import host
from ckptorch.store import Store

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

host.usable_cores = lambda: 2
before = peak()
store = Store(Path(sys.argv[1]), staging=Path(sys.argv[2]))
with store.writer() as writer:
    blob = writer.add_stream(0)
    writer.commit(1, b"")
print(sum(map(len, store.stream(blob))), peak() - before)
"""


def test_memory_does_not_grow_with_the_stream(directory, tmp_path):
    command = [sys.executable, "-c", MEASURE_GROWTH, directory, tmp_path / "staging"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for block in range(2048):
            child.stdin.write(b"%07d\n" % block * 16384)
        size, growth = map(int, child.communicate()[0].split())
    assert size == 256 * MIB
    assert growth < 80 * MIB
