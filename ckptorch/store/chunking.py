"""Content-defined cuts on page boundaries, so that chunks survive a shift by whole pages.

A rolling hash is far too slow in Python. Instead each page gets a one-byte fingerprint from a few
probed bytes, computed for a whole buffer at once, and some fingerprints end a chunk. Changing these
constants costs deduplication against older checkpoints, but never their readability.
"""

from blake3 import blake3

PAGE = 4096
MIN_CHUNK = 8 * PAGE
MAX_CHUNK = 128 * PAGE

# Every position within a 16-byte word is probed, since often only one byte of a number varies.
# Zero maps to zero, which ends no chunk: untouched memory gives few, large, identical chunks.
_PROBES = [(257 * probe, b"\0" + blake3(bytes([probe])).digest(length=255)) for probe in range(16)]
_ENDS_CHUNK = bytes(1 <= fingerprint <= 10 for fingerprint in range(256))


def cut(buffer: bytes | bytearray, size: int, *, final: bool) -> list[memoryview]:
    """The leading chunks of `buffer[:size]`. Unless `final`, less than MAX_CHUNK is left over."""
    view = memoryview(buffer)
    marks = _marks(buffer, size // PAGE) if size > MIN_CHUNK - PAGE else b""
    chunks = []
    start = 0
    while start < size:
        mark = marks.find(1, (start + MIN_CHUNK) // PAGE - 1, (start + MAX_CHUNK) // PAGE)
        end = (mark + 1) * PAGE if mark >= 0 else start + MAX_CHUNK
        if end > size and not final:
            break
        chunks.append(view[start : min(end, size)])
        start = end
    return chunks


def _marks(buffer: bytes | bytearray, pages: int) -> bytes:
    """A byte for each page: 1 if a chunk may end with it."""
    fingerprints = 0
    for position, table in _PROBES:
        probed = buffer[position : pages * PAGE : PAGE]
        fingerprints ^= int.from_bytes(probed.translate(table), "little")
    return fingerprints.to_bytes(pages, "little").translate(_ENDS_CHUNK)
