"""A manifest makes a checkpoint exist: it holds the document and names every chunk needed."""

import re
from pathlib import Path

import msgspec
import zstandard

from ckptorch.errors import DamagedError
from ckptorch.store.files import list_directory
from ckptorch.store.seal import seal, unseal

_KIND = b"ckptMANI"
_NAME = re.compile(r"([0-9]+)\.manifest")


class Manifest(msgspec.Struct, frozen=True):
    document: bytes
    chunks: bytes  # As in a blob, each chunk once.
    new_packs: list[str]
    # Where the other chunks lay at the commit. Garbage collection moves chunks, so this only
    # serves to name a pack that has gone missing.
    reused_packs: list[str]


def manifest_path(directory: Path, number: int) -> Path:
    return directory / f"{number:08d}.manifest"


def manifest_numbers(directory: Path) -> list[int]:
    matches = map(_NAME.fullmatch, list_directory(directory))
    return sorted(int(match[1]) for match in matches if match)


def encode_manifest(manifest: Manifest) -> bytes:
    return seal(zstandard.compress(msgspec.msgpack.encode(manifest), 1), _KIND)


def read_manifest(directory: Path, number: int) -> Manifest:
    path = manifest_path(directory, number)
    try:
        payload, _ = unseal(path, _KIND)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    return msgspec.msgpack.decode(zstandard.decompress(payload), type=Manifest)
