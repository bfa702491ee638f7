"""Archives ckptorch, its libraries and the engines' programs, for nodes that have only Python."""

import hashlib
import io
import os
import re
import shutil
import sys
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ckptorch.base.durable import open_atomically
from ckptorch.sdk import registry
from ckptorch.sdk.transfer import PortableEngine

_SITE = f"runtime/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
_GROUPS = ("ckptorch.engines", "ckptorch.schedulers")


def write_bundle(target: Path, home: Path) -> None:
    """All the jobs in the directory `home` share one copy, by hard links."""
    trees = _contents()
    shared = home / f".runtime-{_fingerprint(trees.values())}.tar.gz"
    if not shared.exists():
        _write_archive(trees, shared)
    target.unlink(missing_ok=True)
    try:
        os.link(shared, target)
    except FileNotFoundError:  # A submission from another installation has just removed it.
        _write_archive(trees, target)
    except OSError:
        shutil.copyfile(shared, target)
    for other in home.glob(".runtime-*.tar.gz"):
        with suppress(OSError):
            if other != shared and other.stat().st_nlink == 1:
                other.unlink()


def engine_directories() -> dict[str, Path]:
    """The engines' own programs, by the names of their directories in the archive."""
    return {
        f"runtime/{name}": directory
        for name, engine in registry.engines().items()
        if isinstance(engine, PortableEngine) and (directory := engine.portable_directory())
    }


def _write_archive(trees: dict[str, Path], path: Path) -> None:
    with (
        open_atomically(path) as file,
        tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, dereference=True) as archive,
    ):
        for name, tree in trees.items():
            archive.add(tree, name)
        for name, text in _own_metadata().items():
            entry = tarfile.TarInfo(f"{_SITE}/ckptorch.dist-info/{name}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))


def _contents() -> dict[str, Path]:
    """Files and directories, by their names in the archive."""
    backends = [point for group in _GROUPS for point in metadata.entry_points(group=group)]
    trees = engine_directories()
    for library in _libraries(point.dist for point in backends if point.dist):
        for name in _top_level_names(library):
            if (path := Path(str(library.locate_file(name)))).exists():
                trees[f"{_SITE}/{name}"] = path
    # Find our own packages by import: an editable installation does not list its files.
    for package in sorted({"ckptorch", *(point.module.split(".")[0] for point in backends)}):
        if (found := find_spec(package)) and found.origin:
            path = Path(found.origin)
            path = path.parent if found.submodule_search_locations else path
            trees[f"{_SITE}/{path.name}"] = path
    return trees


def _libraries(roots: Iterable[metadata.Distribution]) -> list[metadata.Distribution]:
    """The libraries that `roots` require, directly or not, leaving out their extras."""
    found: dict[str, metadata.Distribution] = {}
    waiting = list({root.name: root for root in roots}.values())
    while waiting:
        for requirement in waiting.pop().requires or ():
            name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower()
            if name not in (*found, "ckptorch") and not re.search(r"\bextra\s*==", requirement):
                with suppress(metadata.PackageNotFoundError):  # It is for another platform.
                    found[name] = metadata.distribution(name)
                    waiting.append(found[name])
    return [found[name] for name in sorted(found)]


def _top_level_names(library: metadata.Distribution) -> list[str]:
    names = {file.parts[0] for file in library.files or ()}
    # A library from the system's own packages lists no files.
    for module in (library.read_text("top_level.txt") or library.name.replace("-", "_")).split():
        names |= {module, f"{module}.py"}
    return sorted(names - {"..", "/", "bin", "__pycache__"})


def _own_metadata() -> dict[str, str]:
    lines = []
    for group in _GROUPS:
        lines.append(f"[{group}]")
        lines += [f"{each.name} = {each.value}" for each in metadata.entry_points(group=group)]
    return {
        "METADATA": f"Name: ckptorch\nVersion: {metadata.version('ckptorch')}\n",
        "entry_points.txt": "\n".join([*lines, ""]),
    }


def _fingerprint(trees: Iterable[Path]) -> str:
    digest = hashlib.sha256(ascii([_SITE, _own_metadata()]).encode())
    for tree in trees:
        for path in sorted([tree, *tree.rglob("*")]):
            if "__pycache__" not in path.parts and path.is_file():
                status = path.stat()
                digest.update(ascii((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
