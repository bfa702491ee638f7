"""Turns Debian's packages into a directory in which CRIU runs, whatever the system's glibc is."""

import io
import os
import re
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

from ckptorch.sdk import CkptorchError

_WANTED = re.compile(r"\./usr/(?:sbin/(criu)|lib/[^/]+-linux-[^/]+/([^/]+\.so\.[^/]+))")

# A plugin that was built for a glibc before 2.34 asks for these, and must not get the system's.
_FOR_PLUGINS = ("libdl.so.2", "libpthread.so.0", "librt.so.1")


def unpack(packages: Iterable[bytes], target: Path) -> None:
    """Fill `target` with the program, the libraries that it loads, and a script to run it."""
    files = _read_files(packages)
    loader = next((name for name in files if re.match(r"ld[\w-]*\.so\.\d+$", name)), None)
    if not loader or "criu" not in files:
        raise CkptorchError("the packages lack CRIU or the dynamic loader.")
    lib = target / "lib"
    lib.mkdir()
    for name, data in files.items():
        (lib / name).write_bytes(data)
        (lib / name).chmod(0o755)
    loaded = output_of(lib / loader, "--library-path", lib, "--list", lib / "criu")
    needed = set(re.findall(r"^\s*(lib\S+) =>", loaded, re.MULTILINE))
    if missing := needed - files.keys():
        raise CkptorchError(f"the packages lack {', '.join(sorted(missing))}.")
    for name in files.keys() - {"criu", loader, *needed, *_FOR_PLUGINS}:
        (lib / name).unlink()
    # No subshells: CRIU runs in PID namespaces where every process id matters.
    (target / "criu").write_text(
        "#!/bin/sh\nlib=${0%/*}/lib\n"
        f'exec "$lib/{loader}" --library-path "$lib" "$lib/criu" "$@"\n'
    )
    for path in (target / "criu", lib, target):
        path.chmod(0o755)  # Whatever the umask is: other people may share this install.


def _read_files(packages: Iterable[bytes]) -> dict[str, bytes]:
    """CRIU and all libraries, each under the name by which the loader looks for it."""
    import arpy

    files, links = {}, {}
    for package in packages:
        try:
            members = arpy.Archive(fileobj=io.BytesIO(package))
            data = next(each.read() for each in members if each.header.name.startswith(b"data.tar"))
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                for entry in archive:
                    if not (match := _WANTED.fullmatch(entry.name)):
                        continue
                    if entry.issym():
                        links[match[1] or match[2]] = entry.linkname
                    elif content := archive.extractfile(entry):
                        files[match[1] or match[2]] = content.read()
        except (arpy.ArchiveFormatError, tarfile.TarError, StopIteration) as error:
            raise CkptorchError(f"a package cannot be unpacked: {error}") from error
    renamed = {name: files[file] for name, file in links.items() if file in files}
    return {name: data for name, data in files.items() if name not in links.values()} | renamed


def output_of(*argv: str | Path, cwd: Path | None = None) -> str:
    # What the user preloads is made for the system's glibc, and not for the one beside CRIU.
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(
        argv,
        cwd=cwd,
        env=env | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        tail = "\n".join(result.stderr.splitlines()[-5:])
        raise CkptorchError(f"{Path(argv[0]).name} exited with {result.returncode}:\n{tail}")
    return result.stdout
