"""Installs engines, from a mirror or from a bundle that was packed on another machine.

A bundle is a zip archive, with a folder of files for each engine and a list of their checksums.
"""

import hashlib
import os
import platform
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from ckptorch.api.doctor import Diagnosis, general_engines, try_engine
from ckptorch.base import durable
from ckptorch.errors import CkptorchError, DamagedError, InputError
from ckptorch.runtime import environment
from ckptorch.sdk import registry
from ckptorch.sdk.engine import Downloadable, Installable
from ckptorch.spec.model import JobSpec

FORMAT = 1
_CONTENTS = "contents.json"

Report = Callable[[str], None]


class _Contents(Struct):
    machine: str
    engines: dict[str, dict[str, str]]
    """The SHA-256 of each file, by the engine's name and the file's."""


def mirror_url(text: str) -> str:
    if os.path.isdir(text):
        return Path(text).absolute().as_uri()
    try:
        parts = urllib.parse.urlsplit(text)
        if "@" in parts.netloc:  # It would be shown in every message.
            raise InputError("Give the mirror's address without a user name or password.")
        is_remote = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if (is_remote or parts.scheme == "file") and text.split() == [text]:
            return text
    except ValueError:
        pass
    raise InputError(
        f"The mirror {text!r} is neither a directory nor an address such as "
        "https://mirror.example.org/debian. Correct --mirror or CKPTORCH_MIRROR."
    )


def install_engines(spec: JobSpec, mirror: str | None, report: Report) -> Iterator[Diagnosis]:
    """Those that can be installed and do not work yet."""
    env = environment.prepare(spec)
    for name in general_engines():
        engine, found = registry.engine(name), try_engine(name, spec, env)
        if not found.ok and isinstance(engine, Installable):
            try:
                if isinstance(engine, Downloadable):
                    engine.install(report, mirror)
                else:
                    engine.install(report)
                found = try_engine(name, spec, env)
            except CkptorchError as error:
                found = Diagnosis("engine", name, False, str(error))
        yield found


def pack(bundle: Path, mirror: str | None, report: Report) -> None:
    contents = _Contents(platform.machine(), {})
    try:
        with durable.open_atomically(bundle) as file, zipfile.ZipFile(file, "w") as archive:
            os.fchmod(file.fileno(), 0o644)  # It holds public software, and is made to be shared.
            for name, engine in _downloadable_engines().items():
                files = engine.download(report, mirror)
                contents.engines[name] = {path: _sha256(data) for path, data in files.items()}
                for path, data in files.items():
                    archive.writestr(f"{name}/{path}", data)
            archive.writestr(_CONTENTS, durable.encode(contents, FORMAT))
    except OSError as error:
        raise InputError(f"Cannot write {bundle}: {error.strerror}. Name another file.") from error


def install_bundle(spec: JobSpec, bundle: Path, report: Report) -> Iterator[Diagnosis]:
    packed = _read(bundle)
    for name, engine in _downloadable_engines().items():
        if name in packed:
            engine.install_downloaded(report, packed[name])
    env = environment.prepare(spec)
    return (try_engine(name, spec, env) for name in general_engines())


def _downloadable_engines() -> dict[str, Downloadable]:
    engines = registry.engines().items()
    return {name: engine for name, engine in engines if isinstance(engine, Downloadable)}


def _read(bundle: Path) -> dict[str, dict[str, bytes]]:
    packed: dict[str, dict[str, bytes]] = {}
    try:
        with zipfile.ZipFile(bundle) as archive:
            contents = durable.decode(archive.read(_CONTENTS), _Contents, FORMAT, bundle)
            for name, checksums in contents.engines.items():
                packed[name] = {path: archive.read(f"{name}/{path}") for path in checksums}
                for path, data in packed[name].items():
                    if _sha256(data) != checksums[path]:
                        raise ValueError(f"{path} fails its checksum")
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read the bundle {bundle}: {error.strerror}.") from error
    # zipfile raises each of these for some kind of damage.
    except (
        zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError, RuntimeError
    ) as error:  # fmt: skip
        raise DamagedError(
            f"{bundle} is cut short, altered or no bundle ({error}). Nothing was installed. "
            "Copy it again, or make a new one with `ckptorch setup --pack`."
        ) from error
    if contents.machine != platform.machine():
        raise InputError(
            f"{bundle} is for {contents.machine}, and this machine is {platform.machine()}. "
            "Pack one on a machine of this kind."
        )
    return packed


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
