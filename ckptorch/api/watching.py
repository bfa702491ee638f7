"""Looking at many jobs, once or for a long time."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckptorch.api.queues import Queues
from ckptorch.api.status import ACTIVE, Status, statuses
from ckptorch.errors import CkptorchError, DamagedError, InputError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal

_SHORTEST_NAP_S = 0.1
_LONGEST_NAP_S = 1.0


def open_job(path: Path) -> JobDirectory:
    try:
        return JobDirectory(path)
    except FileNotFoundError:
        raise InputError(f"The job in {path} has been moved or removed.") from None
    except OSError as error:
        raise DamagedError(f"The job in {path} cannot be read: {error.strerror}.") from error


def glance(path: Path) -> tuple[JobDirectory, Journal]:
    return open_job(path), Journal.at_a_glance(path)


def survey(paths: Sequence[Path], queues: Queues) -> tuple[list[Status], list[str]]:
    """The jobs that can be read, and what is wrong with the others."""
    jobs, problems = [], []
    for path in paths:
        try:
            jobs.append(glance(path))
        except (CkptorchError, OSError) as error:
            problems.append(str(error))
    return statuses(jobs, queues), problems


def follow(paths: Sequence[Path]) -> Iterator[list[Status]]:
    """The jobs' statuses, again and again. In the last, none is queued or running."""
    queues = Queues()
    for _ in ticks():
        found = statuses([glance(path) for path in paths], queues)
        yield found
        if not any(status.state in ACTIVE for status in found):
            return


def ticks() -> Iterator[None]:
    """Quick at first. Later, or if each look is costly, slow enough to spare a file server."""
    began = time.monotonic()
    while True:
        before = time.process_time()
        yield
        nap = min(_SHORTEST_NAP_S + (time.monotonic() - began) / 100, _LONGEST_NAP_S)
        time.sleep(max(nap, 4 * min(time.process_time() - before, _LONGEST_NAP_S)))
