"""A sandbox for rehearsals and checks: real files cannot be changed."""

import os
from collections.abc import Iterable
from pathlib import Path

from ckptorch.sandbox import linux


def isolate(writable: Iterable[Path], private: Path, *, network: bool = False) -> None:
    """Continue as PID 1 of a new sandbox. Raises OSError if this node allows none.

    Changes below the `writable` directories land in `private`/sandbox. The process that called
    this stays outside until the sandbox ends and exits with its status; killing it ends the
    sandbox. Inside, `private` is empty and writable. Without `network` there is only a
    loopback of its own. Call this before any thread is started.
    """
    workspace = private / "sandbox"
    (workspace / "private").mkdir(mode=0o700, parents=True)
    own_network = 0 if network else linux.CLONE_NEWNET
    linux.enter_namespaces(linux.CLONE_NEWPID | linux.CLONE_NEWIPC | own_network)
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256)
    linux.die_with_parent()
    if own_network:
        linux.bring_up_loopback()

    lowers = {directory: linux.fd_path(str(directory)) for directory in _outermost(writable)}
    # What the host's automounter adds from now on would arrive writable.
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.bind(str(workspace), str(workspace))
    linux.set_read_only("/", True)
    linux.set_read_only(str(workspace), False)
    if any(workspace.is_relative_to(directory) for directory in lowers):
        # An overlay cannot keep its changes inside the directory that it covers.
        linux.mount("tmpfs", str(workspace), "tmpfs")
        (workspace / "private").mkdir(mode=0o700)
    layers = Path(linux.fd_path(str(workspace)))

    linux.mount_private_proc_and_shm()
    for number, (directory, lower) in enumerate(lowers.items()):
        upper, work = layers / f"upper{number}", layers / f"work{number}"
        upper.mkdir()
        work.mkdir()
        os.makedirs(directory, exist_ok=True)  # It is missing if it lies in /dev/shm.
        options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
        linux.mount("overlay", str(directory), "overlay", options=options)
    os.makedirs(private, exist_ok=True)
    linux.bind(str(layers / "private"), str(private))
    os.chdir("/")


def _outermost(directories: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for directory in sorted({path.resolve() for path in directories if path.is_dir()}):
        if not (kept and directory.is_relative_to(kept[-1])):
            kept.append(directory)
    return kept
