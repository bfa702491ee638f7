"""Fetches CRIU's packages from the first of several mirrors that has them."""

import http.client
import platform
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable

from ckptorch.sdk import MIB, CkptorchError
from ckptorch_criu import apt_index
from ckptorch_criu.pins import Downloads, Package, load_pins

_TIMEOUT_S = 20
_TRIES = 2


class _NoAnswerError(CkptorchError):
    """The fault is the mirror's or the network's, so other packages would fare no better."""


def download(mirror: str | None, report: Callable[[str], None]) -> Downloads:
    """The pinned packages. Failing those, the current ones, if apt is here to check signatures."""
    near = [each.rstrip("/") for each in (mirror, apt_index.own_mirror()) if each]
    try:
        return _download_pinned(near, report)
    except CkptorchError as error:
        failures = [str(error)]
    for each in dict.fromkeys(near if apt_index.is_usable() else ()):
        report(f"The pinned packages cannot be had. Using the current signed index of {each}")
        try:
            return apt_index.download_current(each, report)[0]
        except CkptorchError as error:
            failures.append(f"The signed index of {each} cannot be used either: {error}")
    raise CkptorchError("\n".join(failures))


def _download_pinned(near: list[str], report: Callable[[str], None]) -> Downloads:
    pins = load_pins()
    if not pins.packages:
        raise CkptorchError(f"no packages are pinned for {platform.machine()}.")
    mirrors = list(dict.fromkeys([*near, *pins.archives]))
    opener = _opener()
    downloads: Downloads = {}
    silent: dict[str, str] = {}
    for number, package in enumerate(pins.packages, 1):
        size = f"{package.size / MIB:.1f} MiB"
        report(f"Downloading {number} of {len(pins.packages)}: {package.name} ({size})")
        faults = dict(silent)
        for mirror in (each for each in mirrors if each not in faults):
            try:
                downloads[package.path] = _fetch(opener, mirror, package)
                break
            except CkptorchError as error:
                report(f"  {mirror}: {error}")
                faults[mirror] = str(error)
                if isinstance(error, _NoAnswerError):
                    silent[mirror] = str(error)
        else:
            causes = "".join(f"\n  {mirror}: {fault}" for mirror, fault in faults.items())
            raise CkptorchError(f"no mirror gives a sound copy of {package.name}.{causes}")
    return downloads


def _opener() -> urllib.request.OpenerDirector:
    """An opener that follows the proxy variables, and trusts what the system trusts."""
    # A Python from uv or conda does not look where Red Hat keeps its certificates.
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))


def _fetch(opener: urllib.request.OpenerDirector, mirror: str, package: Package) -> bytes:
    url = f"{mirror}/{urllib.parse.quote(package.path)}"
    for _ in range(_TRIES):
        try:
            with opener.open(url, timeout=_TIMEOUT_S) as response:
                data: bytes = response.read(package.size + 1)
        except urllib.error.HTTPError as error:
            if error.code in (404, 410):
                raise CkptorchError(f"it is missing (HTTP {error.code})") from None
            failure: CkptorchError = CkptorchError(f"the server answers {error}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, FileNotFoundError):  # The mirror is a directory.
                raise CkptorchError("it is missing") from None
            failure = _NoAnswerError(f"the connection failed ({cause})")
        else:
            if not (fault := package.fault_in(data)):
                return data
            failure = CkptorchError(fault)
    raise failure
