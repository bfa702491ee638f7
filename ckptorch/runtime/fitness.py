"""What an image needs of the node that restores it, and copies of its code, in case of upgrades."""

import os
import platform
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct

from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import is_within
from ckptorch.errors import UnfitNodeError
from ckptorch.runtime.scratch import Scratch
from ckptorch.sandbox import container as sandbox
from ckptorch.sdk.engine_tools import Fingerprint
from ckptorch.store import Blob, Store, Writer

# Programs choose their code by these once, at start. The other flags concern only the kernel.
_X86_INSTRUCTIONS = re.compile(
    r"s?sse|pni|avx|amx|fma|f16c|bmi|adx|abm|popcnt|movbe|v?aes|v?pclmul|sha|gfni|xsave$|xsavec"
    r"|rdrand|rdseed|rtm$"
)
_C_LIBRARY_DATA = re.compile(r"/usr/(lib|share)[^ ]*/(locale|gconv)/")


class Needs(Struct, frozen=True):
    machine: str
    cpu_features: tuple[str, ...]
    code: dict[str, Fingerprint]
    copies: dict[str, Blob] = {}
    """Of the code, and of the C library's data files, for when they have been upgraded."""
    data: dict[str, Fingerprint] = {}


def cpu_features() -> set[str]:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, values = line.partition(":")
        if key.strip() == "flags":
            return set(filter(_X86_INSTRUCTIONS.match, values.split()))
        if key.strip() == "Features":
            return set(values.split())
    return set()


def measure(
    open_files: OpenFiles,
    skipped: Container[str],
    ignored: Sequence[str],
    box: sandbox.Container,
    writer: Writer,
    earlier: Needs | None,
) -> Needs:
    """`skipped` files are saved with the job anyway. No copy is kept of `ignored` ones."""
    needs = Needs(platform.machine(), tuple(sorted(cpu_features())), {}, {}, {})
    known = earlier.code | earlier.data if earlier else {}
    data = filter(_C_LIBRARY_DATA.match, open_files.read) if box.has_namespaces else ()
    for paths, found in ((open_files.code, needs.code), (data, needs.data)):
        for path in (path for path in paths if path not in skipped):
            try:
                found[path] = Fingerprint.of(f"{box.root}{path}", known.get(path))
                file = open(f"{box.root}{path}", "rb", buffering=0)  # noqa: SIM115
            except OSError:  # Compiled on the fly and deleted since, or not readable.
                continue
            with file:
                if not box.has_namespaces or any(fnmatch(path, each) for each in ignored):
                    continue
                blob = earlier.copies.get(path) if earlier else None
                if not (blob and known[path].digest == found[path].digest and writer.reuse(blob)):
                    blob = writer.add_file(file.fileno(), found[path].size)
                needs.copies[path] = blob
    return needs


def check_cpu(needs: Needs) -> None:
    if needs.machine != platform.machine():
        raise UnfitNodeError(f"The job was saved on {needs.machine}, not {platform.machine()}.")
    if missing := set(needs.cpu_features) - cpu_features():
        raise UnfitNodeError(
            f"This CPU lacks {', '.join(sorted(missing))}, which the job may be using. "
            "Keep the job to nodes like the one that saved it."
        )


def provide_code(
    needs: Needs, box: sandbox.Container, store: Store, scratch: Scratch, workdir: str
) -> list[str]:
    """Show the job, and nobody else, the old version of each file that has changed. Lists those."""
    changed = {}
    for path, saved in (needs.code | needs.data).items():
        with suppress(OSError):
            if Fingerprint.of(f"{box.root}{path}", saved).digest == saved.digest:
                continue
        changed[path] = saved
    copies: dict[str, str] = {}
    for path, saved in changed.items():
        # To show a missing file takes making its folder read-only.
        is_in_the_way = not os.path.lexists(f"{box.root}{path}") and is_within(
            workdir, _nearest_folder(box, path)
        )
        if path in needs.copies and box.has_namespaces and not is_in_the_way:
            copy = scratch.path / "code" / str(len(copies))
            copy.parent.mkdir(exist_ok=True)
            with copy.open("wb") as file:
                file.writelines(store.stream(needs.copies[path]))
            copy.chmod(0o500)
            os.utime(copy, ns=(saved.mtime_ns, saved.mtime_ns))
            copies[path] = str(scratch.inside.path / "code" / copy.name)
        elif path in needs.code:
            raise UnfitNodeError(
                f"{path}, which the job is running, is missing or has changed since the "
                "checkpoint. Put the old version back, or remove the job and start it again."
            )
    if copies:
        box.show_files(copies)
    return sorted(copies)


def _nearest_folder(box: sandbox.Container, path: str) -> str:
    return str(next(each for each in Path(path).parents if os.path.isdir(f"{box.root}{each}")))
