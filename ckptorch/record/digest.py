"""A journal folded up to some point, so that looking at a job does not read its whole past.

Only a cache: no decision rests on it, and one that is missing, torn or stale is ignored.
"""

import functools
import os
import zlib
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.errors import CkptorchError
from ckptorch.record.state import State

FORMAT = 1
_SEAM_BYTES = 256


class Digest(Struct, frozen=True):
    offset: int
    """How much of the journal is folded in."""
    state: State
    unsaved_since: float | None


def read_digest(journal: Path) -> Digest | None:
    with suppress(OSError, CkptorchError):
        checksum, _, body = _path(journal).read_bytes().partition(b" ")
        digest = durable.decode(body, Digest, FORMAT, journal)
        if checksum == _checksum(body, journal, digest.offset):
            return digest
    return None


def write_digest(journal: Path, digest: Digest) -> None:
    """Any reader may. Two at once, or a crash, at worst leave one that fails its checksum."""
    body = durable.encode(digest, FORMAT)
    with suppress(OSError):
        checksum = _checksum(body, journal, digest.offset)
        # An administrator's look must not leave a file that the job's owner cannot replace.
        if journal.stat().st_uid == os.geteuid():
            with open(_path(journal), "wb", opener=durable.open_private) as file:
                file.write(b"%s %s" % (checksum, body))


def _path(journal: Path) -> Path:
    return journal.with_suffix(".digest")


def _checksum(body: bytes, journal: Path, offset: int) -> bytes:
    """Also covers the journal's last folded bytes, which tell if it was cut short or replaced."""
    with journal.open("rb", buffering=0) as file:
        file.seek(max(offset - _SEAM_BYTES, 0))
        seam = file.read(min(offset, _SEAM_BYTES))
    return b"%08x" % zlib.crc32(seam + body, _folding_rules())


@functools.cache
def _folding_rules() -> int:
    """Another release may fold the same events into another state."""
    sources = (Path(__file__).with_name(name) for name in ("events.py", "state.py", "journal.py"))
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))
