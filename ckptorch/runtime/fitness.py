"""What an image needs of the node that restores it."""

import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptorch.base.paths import PathMap
from ckptorch.errors import UnfitNodeError
from ckptorch.sdk.engine_tools import Fingerprint

# Programs choose their code by these once, at start. The other flags concern only the kernel.
_X86_INSTRUCTIONS = re.compile(
    r"s?sse|pni|avx|amx|fma|f16c|bmi|adx|abm|popcnt|movbe|v?aes|v?pclmul|sha|gfni|xsave$|xsavec"
    r"|rdrand|rdseed|rtm$"
)


class Needs(Struct, frozen=True):
    machine: str
    cpu_features: tuple[str, ...]
    code: dict[str, Fingerprint]


def cpu_features() -> set[str]:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, values = line.partition(":")
        if key.strip() == "flags":
            return set(filter(_X86_INSTRUCTIONS.match, values.split()))
        if key.strip() == "Features":
            return set(values.split())
    return set()


def measure(code: Iterable[str], paths: PathMap, earlier: Needs | None) -> Needs:
    files = {}
    for path in code:
        with suppress(OSError):  # Compiled on the fly and deleted since, or not readable.
            files[path] = Fingerprint.of(
                paths.outside(path), earlier.code.get(path) if earlier else None
            )
    return Needs(platform.machine(), tuple(sorted(cpu_features())), files)


def check(needs: Needs, paths: PathMap) -> None:
    if needs.machine != platform.machine():
        raise UnfitNodeError(f"The job was saved on {needs.machine}, not {platform.machine()}.")
    if missing := set(needs.cpu_features) - cpu_features():
        raise UnfitNodeError(
            f"This CPU lacks {', '.join(sorted(missing))}, which the job may be using. "
            "Keep the job to nodes like the one that saved it."
        )
    for path, saved in needs.code.items():
        try:
            changed = Fingerprint.of(paths.outside(path), saved).digest != saved.digest
        except OSError:
            changed = True
        if changed:
            raise UnfitNodeError(
                f"{path}, which the job is running, is missing or has changed since the "
                "checkpoint. Put the old version back, or remove the job and start it again."
            )
