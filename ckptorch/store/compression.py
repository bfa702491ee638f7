"""zstd where it pays. A chunk is compressed exactly if it is stored shorter than it is."""

import threading

import zstandard

from ckptorch.store.chunking import MIN_CHUNK, PAGE

# Arrays of floats shrink by about a tenth, which is not worth the time at either end.
_WORTHWHILE_RATIO = 0.8
_SAMPLES = 4
_SAMPLE_BYTES = 1024


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def looks_compressible(chunk: memoryview) -> bool:
    """A guess from a few samples. Small chunks are always worth a try."""
    if len(chunk) < MIN_CHUNK:
        return True
    pages = len(chunk) // PAGE
    starts = (pages * (2 * part + 1) // (2 * _SAMPLES) * PAGE for part in range(_SAMPLES))
    sample = b"".join(chunk[start : start + _SAMPLE_BYTES] for start in starts)
    return len(compress(sample)) < len(sample)


def compress(chunk: bytes | memoryview) -> bytes | memoryview:
    """The form in which to store `chunk`."""
    compressed = _contexts.compressor.compress(chunk)
    return compressed if len(compressed) <= len(chunk) * _WORTHWHILE_RATIO else chunk


def expand(stored: bytes, length: int) -> bytes | None:
    """Undo `compress`, or return None if `stored` cannot be a chunk of this length."""
    if len(stored) == length:
        return stored
    try:
        # A damaged header could ask for any amount of memory.
        if zstandard.frame_content_size(stored) != length:
            return None
        return _contexts.decompressor.decompress(stored)
    except zstandard.ZstdError:
        return None
