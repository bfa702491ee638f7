import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptorch.store import Store
from ckptorch.store.chunking import MAX_CHUNK, PAGE
from support.store import KIB, MIB, add, blobs, commit, disk_usage, load, noise, save, text


def add_through_pipe(writer, data, piece):
    read_end, write_end = os.pipe()

    def feed():
        with open(write_end, "wb") as pipe:
            for start in range(0, len(data), piece):
                pipe.write(data[start : start + piece])
                pipe.flush()

    feeder = threading.Thread(target=feed)
    feeder.start()
    with open(read_end, "rb"):
        blob = writer.add_stream(read_end)
    feeder.join()
    return blob


@pytest.mark.parametrize("size", [0, 1, PAGE, MAX_CHUNK, MAX_CHUNK + 1, 2 * MIB, 7 * MIB + 13])
def test_a_pipe_and_a_file_give_the_same_blob_and_it_reads_back(store, directory, size):
    data = (noise(MIB) + text(2 * MIB) + bytes(2 * MIB) + noise(MIB, 1) + bytes(2 * MIB))[:size]
    with store.writer() as writer:
        blob = add_through_pipe(writer, data, piece=10_007)
        assert add(writer, data) == blob
        assert commit(writer, 1, blob).logical_bytes == 2 * size
    reopened = Store(directory)
    reopened.verify(1)
    assert b"".join(reopened.stream(blob, share=0.01)) == data
    assert load(reopened, 1) == [data]


def test_reading_an_empty_store_creates_nothing(store, tmp_path):
    assert store.numbers() == []
    store.remove([1])
    with pytest.raises(FileNotFoundError, match="mounted"):
        store.document(1)
    assert list(tmp_path.iterdir()) == []


def test_everything_is_private_and_accounted_for(store, directory, tmp_path):
    stored = save(store, 1, noise(MIB), *(b"file %d" % i for i in range(500)))
    assert sorted(map(Path, stored.new_files)) == sorted(directory.iterdir())
    assert len(stored.new_files) == 2
    assert stored.new_bytes == disk_usage(directory)
    for path in tmp_path.rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)


def test_nothing_is_overwritten(store):
    save(store, 1, b"first")
    with pytest.raises(FileExistsError):
        save(store, 1, b"second")
    assert load(store, 1) == [b"first"]


def counters(size):
    return struct.pack(f"<{size // 8}q", *range(size // 8))


@pytest.mark.parametrize("make", [noise, text, counters])
def test_chunks_survive_a_shift_by_pages(store, make):
    data = make(16 * MIB)
    first = save(store, 1, data)
    shifted = noise(3 * PAGE, 1) + data[: 8 * MIB] + data[8 * MIB + 5 * PAGE :]
    assert save(store, 2, shifted).new_bytes < first.new_bytes / 10
    assert load(store, 2) == [shifted]


def test_equal_data_is_stored_once(store):
    data = noise(3 * MIB)
    assert save(store, 1, data, data).new_bytes < len(data) * 1.01
    assert len(save(store, 2, data).new_files) == 1


def test_compression_is_used_only_where_it_pays(store):
    assert save(store, 1, text(MIB)).new_bytes < 0.6 * MIB
    barely = noise(MIB).translate(bytes(range(128)) * 2)  # Seven bits in each byte.
    assert save(store, 2, barely).new_bytes > MIB


def test_idle_streams_never_hold_up_the_others(store):
    """One thread writes to each pipe in turn, as an engine does, with more pipes than buffers."""
    contents = [noise(700 * KIB, seed) for seed in range(40)]
    pipes = [os.pipe() for _ in contents]
    with store.writer() as writer, ThreadPoolExecutor(len(pipes)) as pool:
        futures = [pool.submit(writer.add_stream, read_end) for read_end, _ in pipes]
        for part in (slice(0, 300 * KIB), slice(300 * KIB, None)):
            for data, (_, write_end) in zip(contents, pipes, strict=True):
                os.write(write_end, data[part])
        for _, write_end in pipes:
            os.close(write_end)
        commit(writer, 1, *(future.result() for future in futures))
    for read_end, _ in pipes:
        os.close(read_end)
    assert load(store, 1) == contents


def test_an_extended_file_is_read_only_at_its_tail(store):
    old, tail = noise(3 * MIB + 5), noise(KIB, 1)
    save(store, 1, old)
    with store.writer() as writer:
        # The head differs from what is claimed, so reading it would show.
        blob = add(writer, bytes(MIB) + old[MIB:] + tail, extends=blobs(store, 1)[0])
        assert blob == add(writer, old + tail)
        commit(writer, 2, blob)
    store.remove([1])
    assert load(store, 2) == [old + tail]


@pytest.mark.parametrize("size", [0, 10, MIB])
def test_extending_by_nothing_or_less(store, size):
    data = noise(MIB)
    save(store, 1, data)
    with store.writer() as writer:
        commit(writer, 2, add(writer, data[:size], extends=blobs(store, 1)[0]))
    store.remove([1])
    assert load(store, 2) == [data[:size]]


@pytest.mark.parametrize("size", [100, 5 * MIB])
def test_a_file_is_read_up_to_its_stated_size_and_must_have_it(store, tmp_path, size):
    data = noise(size)
    (tmp_path / "file").write_bytes(data)
    with store.writer() as writer, open(tmp_path / "file", "rb") as file:
        blob = writer.add_file(file.fileno(), size - 7)
        with pytest.raises(OSError, match="shrank"):
            writer.add_file(file.fileno(), size + 1)
        commit(writer, 1, blob)
    store.verify(1)
    assert load(store, 1) == [data[:-7]]


def test_a_reused_blob_outlives_its_checkpoint(store):
    save(store, 1, noise(MIB))
    (blob,) = blobs(store, 1)
    with store.writer() as writer:
        assert writer.reuse(blob)
        assert commit(writer, 2, blob).logical_bytes == MIB
    store.remove([1])
    assert load(store, 2) == [noise(MIB)]


@pytest.mark.parametrize("intact", [0, 3 * MIB + 1, 5 * MIB])
def test_a_file_is_repaired_from_its_first_difference(store, tmp_path, intact):
    data = noise(4 * MIB) + bytes(MIB)
    save(store, 1, data)
    (blob,) = blobs(store, 1)
    (tmp_path / "file").write_bytes(data[:intact].ljust(len(data), b"x"))
    with open(tmp_path / "file", "r+b") as file:
        prefix = store.matching_prefix(blob, file.fileno())
        assert intact - MAX_CHUNK < prefix <= intact
        store.write_from(blob, file.fileno(), prefix)
        assert store.matching_prefix(blob, file.fileno()) == len(data)
        with pytest.raises(ValueError, match="boundary"):
            store.write_from(blob, file.fileno(), 1)
    assert (tmp_path / "file").read_bytes() == data
