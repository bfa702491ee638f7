"""What the submit host leaves for HTCondor to bring to the node."""

import glob
import os
import tarfile
from pathlib import Path

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.errors import InputError
from ckptorch.record.jobdir import DEFAULT_HOME, JobDirectory
from ckptorch.sdk.scheduler import Submission
from ckptorch.spec.model import JobSpec
from ckptorch_htcondor import terms
from ckptorch_htcondor.options import HtcondorOptions
from ckptorch_htcondor.transfer.bundle import drafting, place_bundle

FORMAT = 1


class Order(Struct, frozen=True):
    """Paths are the submit host's."""

    directory: str
    checkpoints: str
    workdir: str
    inputs: tuple[str, ...]
    """The patterns that the archive of inputs was made from."""


def read_order(folder: Path) -> Order:
    return durable.decode((folder / terms.ORDER).read_bytes(), Order, FORMAT, terms.ORDER)


def prepare(submission: Submission) -> None:
    job, spec = JobDirectory(submission.directory), submission.spec
    folder = job.path / terms.FOLDER
    for pattern in HtcondorOptions.of(spec).outputs:
        if _is_outside(pattern):
            raise InputError(
                f"htcondor.outputs: {pattern} is outside the working directory, and only that "
                "comes back from the node. Have the job write it there, and give a relative path."
            )
    # Saved processes may be halfway through reading the inputs, so those must not change.
    packed = (folder / terms.ORDER).exists() and read_order(folder).inputs == HtcondorOptions.of(
        spec
    ).inputs
    if not (packed and job.journal().state.has_saved_work):
        _pack_inputs(spec, folder / terms.INPUTS, skipped=[job.path, job.checkpoints])
    place_bundle(folder / terms.RUNTIME, job.path.parent)
    for directory in (job.checkpoints, job.path / "requests"):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    order = Order(
        str(job.path), str(job.checkpoints), spec.workdir, HtcondorOptions.of(spec).inputs
    )
    durable.write_atomically(folder / terms.ORDER, durable.encode(order, FORMAT))


def _pack_inputs(spec: JobSpec, path: Path, skipped: list[Path]) -> None:
    """An archive keeps paths, modes and times, which HTCondor's own transfer would not."""
    ours = {os.path.realpath(each) for each in skipped}

    def add(source: str, name: str) -> None:
        if os.path.basename(source) != DEFAULT_HOME and os.path.realpath(source) not in ours:
            archive.add(source, name, recursive=False)
            for child in sorted(os.listdir(source)) if os.path.isdir(source) else ():
                add(os.path.join(source, child), os.path.join(name, child))

    try:
        with drafting(path) as file, tarfile.open(None, "w", file, dereference=True) as archive:
            for name, source in _inputs(spec).items():
                add(source, name)
    except OSError as error:
        raise InputError(f"htcondor.inputs cannot be packed for the node: {error}") from error


def _inputs(spec: JobSpec) -> dict[str, str]:
    """By their names on the node. As in HTCondor, what lies outside arrives under its base name."""
    found: dict[str, str] = {}
    for pattern in HtcondorOptions.of(spec).inputs:
        if not (names := matches(pattern, spec.workdir)):
            raise InputError(f"htcondor.inputs: nothing in {spec.workdir} matches {pattern}.")
        for match in names:
            source = os.path.normpath(os.path.join(spec.workdir, match))
            name = os.path.relpath(source, spec.workdir)
            name = os.path.basename(source) if _is_outside(name) else name
            if found.setdefault(name, source) != source:
                raise InputError(
                    f"htcondor.inputs: {found[name]} and {source} would both be {name} on the "
                    "node. Link to one of them under another name, and list the link."
                )
    return found


def matches(pattern: str, workdir: str | Path) -> list[str]:
    if os.path.lexists(os.path.join(workdir, pattern)):
        return [pattern]
    return sorted(glob.glob(pattern, root_dir=workdir, recursive=True))


def _is_outside(path: str) -> bool:
    return os.path.normpath(path).split("/")[0] in ("", "..")
