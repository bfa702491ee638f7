"""Installs CRIU without root, and finds what has been installed.

An install is a directory that never changes once it has its name, because running jobs and stored
checkpoints may need it. The first is `ckptorch/criu` in the user's data directory, and later ones
are `criu.2`, `criu.3` and so on beside it.
"""

import errno
import fcntl
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ckptorch.sdk import CkptorchError, wait_until
from ckptorch_criu.pins import Downloads, load_pins
from ckptorch_criu.unpack import output_of, unpack

Report = Callable[[str], None]
Version = tuple[int, ...]

_UNFINISHED = ".criu-"
_LONGEST_WAIT_S = 300
_ADVICE = (
    "Name a Debian mirror with --mirror, or set https_proxy. Without a network, run `ckptorch setup"
    " --pack FILE` elsewhere and `ckptorch setup --from FILE` here. Or ask your site to put CRIU"
    " 4.2 or newer on PATH."
)


def all_installed() -> list[Path]:
    """The user's own installs and then the shared ones, with the latest of each first."""
    shared = (os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(":")
    homes = [_own_home(), *(Path(each, "ckptorch") for each in shared if os.path.isabs(each))]
    return [criu for home in homes for criu in _installed_in(home)]


def installed_criu() -> Path | None:
    return next(iter(all_installed()), None)


def install_criu(report: Report, mirror: str | None = None) -> Path:
    """Install CRIU, unless one as new as the pinned one is there and runs. Returns the program."""
    pinned = _version_among(package.path for package in load_pins().packages)

    def find() -> Path | None:
        return next((each for each in all_installed() if _version_of(each) >= pinned), None)

    return find() or _install(find, partial(download_criu, mirror, report), report)


def download_criu(mirror: str | None, report: Report) -> Downloads:
    from ckptorch_criu.download import download  # Every job would pay for importing HTTP and TLS.

    try:
        return download(mirror, report)
    except CkptorchError as error:
        raise CkptorchError(f"Cannot download CRIU: {error}\n{_ADVICE}") from error


def install_packages(packages: Mapping[str, bytes], report: Report) -> Path:
    """Install what `download_criu` gave on another machine, unless the user has that version."""
    pins = load_pins().packages
    for pin in pins:
        if pin.path in packages and (fault := pin.fault_in(packages[pin.path])):
            raise CkptorchError(f"The bundle's {pin.name} is refused: {fault}. Pack a new bundle.")
    if packages.keys() - {pin.path for pin in pins}:
        report(
            "The bundle has other packages than this ckptorch pins. They pass its own checksums, "
            "so you are trusting whoever packed it."
        )
    version = _version_among(packages)

    def find() -> Path | None:
        own = _installed_in(_own_home())
        return next((each for each in own if _version_of(each) == version), None)

    return find() or _install(find, lambda: packages, report)


def _install(
    find: Callable[[], Path | None], obtain: Callable[[], Mapping[str, bytes]], report: Report
) -> Path:
    home = _own_home()
    with _explaining_failure(home):
        home.mkdir(parents=True, exist_ok=True)
        if os.statvfs(home).f_flag & os.ST_NOEXEC:
            raise CkptorchError("its file system is mounted noexec")
    with _taking_turns(home, report):
        if criu := find():
            return criu
        packages = obtain()
        try:
            with _explaining_failure(home), _unfinished_directory(home) as directory:
                unpack(packages.values(), directory)
                output_of(directory / "criu", "--version")
                criu = _publish(directory, find)
        except CkptorchError:
            if not (criu := find()):  # Otherwise another run has won, and cleared ours away.
                raise
        _clear_unfinished(home)
    report(f"Installed CRIU in {criu.parent}")
    return criu


def _own_home() -> Path:
    data_home = Path(os.environ.get("XDG_DATA_HOME", ""))
    if not data_home.is_absolute():
        data_home = Path.home() / ".local" / "share"
    return data_home / "ckptorch"


def _installed_in(home: Path) -> list[Path]:
    numbered = {}
    with suppress(OSError):
        for name in os.listdir(home):
            if match := re.fullmatch(r"criu(?:\.(\d+))?", name):
                numbered[int(match[1] or 1)] = home / name / "criu"
    latest_first = (numbered[number] for number in sorted(numbered, reverse=True))
    return [criu for criu in latest_first if os.access(criu, os.X_OK)]


def _version_of(criu: Path) -> Version:
    """Lower than any version if the program does not run."""
    with suppress(OSError, CkptorchError):
        return _parse_version(r"Version: ([\d.]*\d)", output_of(criu, "--version")) or (-1,)
    return (-1,)


def _version_among(paths: Iterable[str]) -> Version:
    return _parse_version(r"/criu_([\d.]*\d)", " ".join(paths)) or (0,)


def _parse_version(pattern: str, text: str) -> Version | None:
    match = re.search(pattern, text)
    return tuple(map(int, re.findall(r"\d+", match[1]))) if match else None


@contextmanager
def _explaining_failure(home: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, CkptorchError) as error:
        raise CkptorchError(
            f"Cannot install CRIU in {home}: {str(error).rstrip('.')}. "
            "To install it elsewhere, set XDG_DATA_HOME."
        ) from error


@contextmanager
def _taking_turns(home: Path, report: Report) -> Iterator[None]:
    """Spares the mirror when a whole array runs `setup`. Nothing else depends on this lock, since
    it may be missing, or hold for one host only, on a cluster's file system."""
    path, descriptor = home / ".setup.lock", -1

    def is_our_turn() -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    with _explaining_failure(home):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not is_our_turn():
            report("Waiting for another `ckptorch setup`")
            wait_until(is_our_turn, _LONGEST_WAIT_S, longest_nap=0.2)
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


@contextmanager
def _unfinished_directory(home: Path) -> Iterator[Path]:
    directory = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=home))
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _publish(directory: Path, find: Callable[[], Path | None]) -> Path:
    """Give `directory` the first free name, unless another run has just installed the same."""
    for path in (*directory.rglob("*"), directory):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    numbers = itertools.count(1)
    while True:
        destination = directory.with_name(f"criu.{next(numbers)}".removesuffix(".1"))
        try:
            return directory.rename(destination) / "criu"
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        if criu := find():
            return criu


def _clear_unfinished(home: Path) -> None:
    """Remove what killed runs have left."""
    for directory in list(home.glob(f"{_UNFINISHED}*")):
        # Renamed first, so that a run that is still alive cannot publish what is half removed.
        with suppress(OSError):
            discarded = directory.rename(home / f"{_UNFINISHED}{os.urandom(8).hex()}")
            shutil.rmtree(discarded, ignore_errors=True)
