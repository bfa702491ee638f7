"""Each run has a process of its own, in a sandbox that shows the real files but keeps them safe."""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec.structs import replace

from ckptorch.base import durable
from ckptorch.base.paths import remove_tree
from ckptorch.base.processes import describe_status, python_command
from ckptorch.check.cycling import run_in_cycles
from ckptorch.check.outputs import Outputs, stamps_below
from ckptorch.check.plain import run_plainly
from ckptorch.check.run import Order, Run, Trouble
from ckptorch.errors import CkptorchError, InputError
from ckptorch.record.jobdir import DEFAULT_HOME, JobDirectory
from ckptorch.sandbox import linux
from ckptorch.sandbox.isolation import isolate
from ckptorch.spec.model import Hooks, JobSpec, Limits

_PROTOCOL = 1

Written = Callable[[], list[Path]]


def carry_out(order: Order) -> Run:
    place = Path(order.place)
    place.mkdir(mode=0o700)
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(
            python_command(__name__), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        ) as worker:
            try:
                reply, errors = worker.communicate(durable.encode(order, _PROTOCOL))
            except BaseException:
                worker.kill()
                worker.communicate()  # Until the processes that share its pipes are gone too.
                raise
    finally:
        remove_tree(place)
    if worker.returncode:
        last_words = "".join(errors.decode(errors="replace").splitlines()[-1:])
        raise CkptorchError(
            f"A run of the check {describe_status(worker.returncode)}. {last_words}"
        )
    return durable.decode(reply, Run, _PROTOCOL, "The result of a run")


def main() -> None:
    linux.die_with_parent()
    order = durable.decode(sys.stdin.buffer.read(), Order, _PROTOCOL, "order")
    try:
        run = _run(order)
    except InputError as error:
        run = Run(trouble=Trouble("bad input", str(error)))
    sys.stdout.buffer.write(durable.encode(run, _PROTOCOL))


def _run(order: Order) -> Run:
    place, workdir = Path(order.place), Path(order.spec.workdir)
    if order.writable is None:
        workdir, written = place / "work", _copy(workdir, place / "work")
    else:
        try:
            written = _enter_sandbox([workdir, *map(Path, order.writable)], place)
        except OSError as error:
            return Run(trouble=Trouble("no sandbox", str(error)))
    job = JobDirectory.create(place / "job", _adapt(order, workdir))
    outputs = Outputs(job, written)
    run = (run_in_cycles if order.engine else run_plainly)(job, order, outputs)
    run.outputs = outputs.read(whole=run.status is not None)
    return run


def _adapt(order: Order, workdir: Path) -> JobSpec:
    """Without what would reach beyond the run, or stop it at other times."""
    spec = order.spec
    task = {"CKPTORCH_TASK": str(spec.array.tasks[0])} if spec.array else {}
    policy = replace(
        spec.checkpoint, every_s="never", rehearse="never", keep=1, dir=None, scratch=order.place
    )
    return replace(
        spec,
        workdir=str(workdir),
        env=spec.env | task,
        engine=order.engine or spec.engine,
        checkpoint=policy,
        limits=Limits(allocations=order.stops + 2, retries=1),
        hooks=Hooks(),
        array=None,
    )


def _enter_sandbox(writable: list[Path], place: Path) -> Written:
    isolate(writable, place)
    # An overlay's upper layer holds just what was changed, however the program went about it.
    mounts = {Path(each.mountpoint): each.opts for each in psutil.disk_partitions(all=True)}
    uppers = {
        directory: Path(upper[1])
        for directory in map(Path.resolve, writable)
        if (upper := re.search("upperdir=([^,]+)", mounts.get(directory, "")))
    }
    return lambda: [
        directory / path.relative_to(upper)
        for directory, upper in uppers.items()
        for path, _ in stamps_below(upper)
    ]


def _copy(workdir: Path, copy: Path) -> Written:
    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if name == DEFAULT_HOME or Path(parent, name) == copy.parent]

    try:
        shutil.copytree(workdir, copy, symlinks=True, ignore=left_out)
    except OSError as error:
        raise InputError(f"Cannot copy {workdir} to {copy.parent}: {error}") from error
    before = set(stamps_below(copy))
    return lambda: [path for path, stamp in stamps_below(copy) if (path, stamp) not in before]
