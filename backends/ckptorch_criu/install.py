"""Installs CRIU for one user, without root, from Debian's packages.

Debian's releases carry a CRIU too old to work rootless, so it comes from the unstable suite, with
the loader and libraries of that suite beside it. The system's own apt state is never changed.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ckptorch.sdk import CkptorchError

OLDEST_VERSION = "4.2"
_SUITE = "sid"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_ADVICE = (
    f"Ask your site to install CRIU {OLDEST_VERSION} or newer, or build it as criu.org/Installation"
    " describes, and put `criu` on PATH. It needs no privileges, only user namespaces."
    " Where those are switched off, put DMTCP on PATH instead."
)

# The system's hooks, pins and exemptions from signature checks are not meant for this download.
_APT_CONFIG = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
#clear APT::Architectures;
APT::Update::Error-Mode "any";
APT::Get::AllowUnauthenticated "false";
APT::Install-Recommends "false";
Acquire::AllowInsecureRepositories "false";
Acquire::Languages "none";
Acquire::Retries "3";
Dir::Etc::SourceParts "/dev/null";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "/dev/null";
Debug::NoLocking "true";
"""


def installed_criu() -> Path | None:
    """The CRIU that `install_criu` left for this user, if any."""
    criu = _destination() / "criu"
    return criu if os.access(criu, os.X_OK) else None


def install_criu(report: Callable[[str], None]) -> Path:
    """Install CRIU if it is missing, telling `report` of each step. Returns the program."""
    if criu := installed_criu():
        return criu
    destination = _destination()
    try:
        mirror = _debian_mirror()
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".criu-", dir=destination.parent) as scratch:
            work = Path(scratch)
            for package in _download(mirror, work, report):
                _run("dpkg-deb", "--extract", package, work / "unpacked")
            _assemble(work / "unpacked", work / "criu")
            _run(work / "criu" / "criu", "--version")
            _publish(work / "criu", destination)
    except (OSError, CkptorchError) as error:
        raise CkptorchError(f"Cannot install CRIU in {destination}: {error}\n{_ADVICE}") from error
    report(f"Installed CRIU in {destination}")
    return destination / "criu"


def _destination() -> Path:
    data_home = Path(os.environ.get("XDG_DATA_HOME", ""))
    if not data_home.is_absolute():
        data_home = Path.home() / ".local" / "share"
    return data_home / "ckptorch" / "criu"


def _debian_mirror() -> str:
    if not (shutil.which("apt-get") and _KEYRING.exists()):
        raise CkptorchError("this machine does not have Debian's apt.")
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)")
    # Labels are known only once apt has fetched its lists; until then, go by the address.
    mirrors = _run(*query, "Label: Debian").split() or [
        address
        for address in _run(*query, "--no-release-info", "Component: main").split()
        if re.search(r"/debian(\.list)?/?$", address)
    ]
    if not mirrors:
        raise CkptorchError("apt's sources name no Debian mirror.")
    return mirrors[0]


def _download(mirror: str, work: Path, report: Callable[[str], None]) -> list[Path]:
    """Fetch CRIU's package and those of its libraries. apt checks them against Debian's keys."""
    archives = work / "cache" / "archives"
    (archives / "partial").mkdir(parents=True)
    (work / "lists" / "partial").mkdir(parents=True)
    (work / "status").touch()
    (work / "apt.conf").write_text(_APT_CONFIG)
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {_SUITE} main\n")
    private_state = (
        f"--config-file={work}/apt.conf",
        f"-oDir::Cache={work}/cache",
        f"-oDir::Cache::Archives={archives}",
        f"-oDir::Cache::pkgcache={work}/cache/pkgcache.bin",
        f"-oDir::State::Lists={work}/lists",
        f"-oDir::State::status={work}/status",
        f"-oDir::Etc::SourceList={work}/sources.list",
    )

    def apt(program: str, *arguments: str) -> str:
        return _run(program, *private_state, *arguments, cwd=archives)

    report(f"Reading the package list of Debian {_SUITE}")
    apt("apt-get", "update")
    record = apt("apt-cache", "show", "--no-all-versions", "criu")
    fields = dict(re.findall(r"^(\S+): (.*)$", record, re.MULTILINE))
    version = fields.get("Version", "0")
    if subprocess.call(["dpkg", "--compare-versions", version, "ge", OLDEST_VERSION]) != 0:
        raise CkptorchError(f"Debian {_SUITE} has no CRIU that new for this architecture.")

    report(f"Downloading CRIU {version} and its libraries")
    # The package also depends on Python, for tools that ckptorch does not use.
    libraries = re.findall(r"(?:^|, )(lib[^\s,]+)", fields["Depends"])
    apt("apt-get", "install", "--yes", "--download-only", *libraries)
    apt("apt-get", "download", "criu")
    return sorted(archives.glob("*.deb"))


def _assemble(unpacked: Path, target: Path) -> None:
    """Gather the program, the libraries that it loads and a script that runs it with them."""
    program = unpacked / "usr" / "sbin" / "criu"
    loader = next(unpacked.glob("usr/lib/*-linux-*/ld*.so.*"), None)
    if loader is None:
        raise CkptorchError("Debian's packages hold no dynamic loader.")
    loaded = _run(loader, "--library-path", loader.parent, "--list", program)
    libraries = [loader.parent / name for name in re.findall(r"^\s*(lib\S+) =>", loaded, re.M)]
    (target / "lib").mkdir(parents=True)
    for file in (program, loader, *libraries):
        shutil.copy(file, target / "lib")
    # No subshells: CRIU runs in PID namespaces where every process id matters.
    (target / "criu").write_text(
        "#!/bin/sh\n"
        "lib=${0%/*}/lib\n"
        f'exec "$lib/{loader.name}" --library-path "$lib" "$lib/criu" "$@"\n'
    )
    (target / "criu").chmod(0o755)


def _publish(assembled: Path, destination: Path) -> None:
    for path in (*assembled.rglob("*"), assembled):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    try:
        assembled.rename(destination)
    except OSError as error:
        # If another run has just installed CRIU, keep its copy, which may already be in use.
        if not installed_criu():
            raise CkptorchError(f"{error.strerror}. Remove it and try again.") from error


def _run(*argv: str | Path, cwd: Path | None = None) -> str:
    result = subprocess.run(
        argv,
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        tail = "\n".join(result.stderr.splitlines()[-5:])
        raise CkptorchError(f"{Path(argv[0]).name} exited with {result.returncode}:\n{tail}")
    return result.stdout
