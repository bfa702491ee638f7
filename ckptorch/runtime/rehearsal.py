"""A rehearsal's own process: restores a checkpoint in a sandbox, saves it, and restores that."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptorch.base import durable
from ckptorch.base.paths import PathMap, is_within
from ckptorch.base.processes import describe_status, log_tail, python_command, wait_until
from ckptorch.errors import CkptorchError, EngineError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime.execution import Execution, Means, execute
from ckptorch.runtime.manifest import Manifest, read_manifest
from ckptorch.runtime.scratch import places, scratch_path
from ckptorch.sandbox import linux
from ckptorch.sandbox.isolation import isolate
from ckptorch.store import Store

_PROTOCOL = 1
_RUN_S = 1.5
_SAVE_TRIES = 4

# The live job goes on numbering its checkpoints in the directory that shows through.
_NUMBER = 10**9


class Order(Struct, frozen=True):
    job: str
    number: int
    means: Means


class Verdict(Struct, frozen=True):
    outcome: Literal["proven", "failed", "inconclusive", "no sandbox"]
    reason: str = ""


def begin(order: Order) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        python_command(__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(durable.encode(order, _PROTOCOL))
    return process


def read_verdict(output: bytes) -> Verdict:
    try:
        return durable.decode(output, Verdict, _PROTOCOL, "verdict")
    except CkptorchError:
        return Verdict("inconclusive", "the trial was killed")


def main() -> None:
    linux.die_with_parent()
    with suppress(OSError):
        linux.write_setting("/proc/self/oom_score_adj", "1000")
    verdict = _rehearse(durable.decode(sys.stdin.buffer.read(), Order, _PROTOCOL, "order"))
    sys.stdout.buffer.write(durable.encode(verdict, _PROTOCOL))


def _rehearse(order: Order) -> Verdict:
    job = JobDirectory(Path(order.job))
    now, scratch, paths = job.location(), scratch_path(job), PathMap(places(job))
    try:
        manifest = read_manifest(Store(job.checkpoints), order.number)
    except CkptorchError as error:
        return Verdict("inconclusive", str(error))
    shared = {
        Path(paths.outside(path)): entry
        for path, entry in manifest.files.items()
        if not is_within(paths.outside(path), str(scratch)) and not is_within(path, "/dev/shm")
    }
    writable = {Path(now.workdir), job.path, job.checkpoints, *(path.parent for path in shared)}
    try:
        isolate(writable, scratch)
    except OSError as error:
        return Verdict("no sandbox", str(error))
    try:
        # Opening a file for writing makes the overlay copy it, so that the live job's writes no
        # longer show through.
        for path in (path for path, entry in shared.items() if entry and entry.held):
            with suppress(FileNotFoundError):
                os.close(os.open(path, os.O_WRONLY))
        return _cycle(job, order.means, manifest)
    except EngineError as error:
        return Verdict("failed", str(error))
    except (CkptorchError, OSError) as error:
        return Verdict("inconclusive", str(error))


def _cycle(job: JobDirectory, means: Means, manifest: Manifest) -> Verdict:
    with execute(job, means, manifest) as execution:
        execution.restore()
        if early_end := _run(job, execution) or _save(job, execution):
            return early_end
        manifest = read_manifest(execution.store, _NUMBER)
    with execute(job, means, manifest) as execution:
        execution.restore()
        return _run(job, execution) or Verdict("proven")


def _run(job: JobDirectory, execution: Execution, seconds: float = _RUN_S) -> Verdict | None:
    wait_until(lambda: execution.poll() is not None, seconds, longest_nap=0.1)
    status = execution.poll()
    if not status:
        return None if status is None else Verdict("proven")
    reason = f"the restored copy {describe_status(status)}. {log_tail(job.stderr, 2)}".strip()
    # A status may be the job's own, or come of the sandbox, which has no network.
    return Verdict("failed" if status < 0 else "inconclusive", reason)


def _save(job: JobDirectory, execution: Execution) -> Verdict | None:
    for tries_left in reversed(range(_SAVE_TRIES)):
        try:
            execution.save(_NUMBER, stay_frozen=lambda: True)
            break
        except EngineError:
            if ended := _run(job, execution, 0.2):
                return ended
            if not tries_left:
                raise
    return None
