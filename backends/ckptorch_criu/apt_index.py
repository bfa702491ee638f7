"""Fetches the CRIU that a Debian mirror has today, with apt, which checks Debian's signature.

This renews the pins, and stands in for them once no mirror has the pinned packages. Debian's
releases carry a CRIU too old to work rootless, so it comes from the unstable suite. The system's
own apt state is never changed.
"""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

from ckptorch.sdk import CkptorchError
from ckptorch_criu.pins import Downloads
from ckptorch_criu.unpack import output_of

_OLDEST_VERSION = "4.2"
_SUITE = "sid"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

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


def is_usable() -> bool:
    return bool(shutil.which("apt-get")) and _KEYRING.exists()


def own_mirror() -> str | None:
    """The Debian mirror that this machine's apt uses. Ubuntu's, for one, would not do."""
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)")
    with suppress(OSError, CkptorchError):
        # Labels are known only once apt has fetched its lists; until then, go by the address.
        mirrors = output_of(*query, "Label: Debian").split() or [
            address
            for address in output_of(*query, "--no-release-info", "Component: main").split()
            if re.search(r"/debian(\.list)?/?$", address)
        ]
        return next(iter(mirrors), None)
    return None


def download_current(
    mirror: str, report: Callable[[str], None], architecture: str | None = None
) -> tuple[Downloads, datetime]:
    """CRIU's package and those of its libraries, with the date of the index that lists them."""
    with tempfile.TemporaryDirectory(prefix="ckptorch-apt-") as scratch:
        work = Path(scratch)
        options = _private_state(work, mirror)
        if architecture:
            options.append(f"-oAPT::Architecture={architecture}")

        def apt(program: str, *arguments: str) -> str:
            return output_of(program, *options, *arguments, cwd=work / "archives")

        def record(package: str) -> dict[str, str]:
            text = apt("apt-cache", "show", "--no-all-versions", package)
            return dict(re.findall(r"^(\S+): (.*)$", text, re.MULTILINE))

        report(f"Reading the package list of Debian {_SUITE}")
        apt("apt-get", "update")
        criu = record("criu")
        version = criu.get("Version", "0")
        if subprocess.call(["dpkg", "--compare-versions", version, "ge", _OLDEST_VERSION]) != 0:
            raise CkptorchError(f"it has no CRIU {_OLDEST_VERSION} or newer for this architecture.")

        report(f"Downloading CRIU {version} and its libraries")
        # The package may also depend on Python, for tools that ckptorch does not use.
        libraries = re.findall(r"(?:^|, )(lib[^\s,]+)", criu["Depends"])
        apt("apt-get", "install", "--yes", "--download-only", *libraries)
        apt("apt-get", "download", "criu")
        downloads = {
            record(file.name.partition("_")[0])["Filename"]: file.read_bytes()
            for file in sorted(work.glob("archives/*.deb"))
        }
        release = next(work.glob("lists/*Release")).read_text()
        return downloads, parsedate_to_datetime(re.findall(r"\nDate: (.*)", release)[0])


def _private_state(work: Path, mirror: str) -> list[str]:
    """Prepare `work` as all of apt's state, and return the options that make apt use it."""
    (work / "archives" / "partial").mkdir(parents=True)
    (work / "lists" / "partial").mkdir(parents=True)
    (work / "status").touch()
    (work / "apt.conf").write_text(_APT_CONFIG)
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {_SUITE} main\n")
    return [
        f"--config-file={work}/apt.conf",
        f"-oDir::Cache={work}",
        f"-oDir::Cache::Archives={work}/archives",
        f"-oDir::Cache::pkgcache={work}/pkgcache.bin",
        f"-oDir::State::Lists={work}/lists",
        f"-oDir::State::status={work}/status",
        f"-oDir::Etc::SourceList={work}/sources.list",
    ]
