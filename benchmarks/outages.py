"""Faults of a chaos run that pass: the storage fails for a moment, and then works again."""

import errno
import time
from collections.abc import Callable
from functools import partial

from rig import Failure
from victim import Victim

from ckptorch.record import events as e

_ERRORS = (errno.EIO, errno.ESTALE, errno.EDQUOT, errno.ETIMEDOUT)
_PLACES = {
    "the job's directory": r"/\.ckptorch/job/",
    "the journal": r"/journal\.log",
    "the store": r"\.(pack|manifest|partial)",
}


def fail(pattern: str, moment: str, job: Victim) -> bool:
    """Nothing may be held against the job or a checkpoint for it."""
    job.make_progress()
    job.reach(moment, at_once=moment == "restore")
    verdicts = job.count(e.Condemned)
    with job.outage.of(pattern, job.chance.choice(_ERRORS)):
        time.sleep(job.chance.uniform(0.6, 1.5))
    job.make_progress()
    if job.count(e.Condemned) > verdicts:
        raise Failure("a checkpoint was marked bad after a passing error")
    return job.outage.was_hit()


OUTAGES: dict[str, Callable[[Victim], bool]] = {
    f"passing errors in {place}{'' if moment == 'any' else f', mid-{moment}'}": partial(
        fail, pattern, moment
    )
    for place, pattern in _PLACES.items()
    for moment in ("any", "restore")
}
