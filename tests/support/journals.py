"""Jobs with a made-up past, written through the real journal. Nothing of them ever ran."""

import time
from pathlib import Path

from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.spec.model import JobSpec

HOUR = 3600


def make_job(path, events, command=("./fit",), **keys):
    job = JobDirectory.create(Path(path), JobSpec(Path(path).name, command, "/", **keys))
    job.journal().record(*events)
    return job


def long_past(allocations, scheduler="slurm", scheduler_id="1"):
    """Four-hour allocations with a checkpoint every hour. It ends in the queue."""
    at = time.time() - allocations * 4.5 * HOUR
    events = [e.Submitted(scheduler, "ticket", at=at), e.Queued(scheduler_id, at=at)]
    number = 0
    for allocation in range(allocations):
        at += (allocation * 7 % 5 + 1) * 300
        events.append(e.Began(f"node{allocation % 7:03}", scheduler_id, at=at))
        if number:
            events += [e.Restoring(number, at=at), e.Restored(number, 40, at=(at := at + 40))]
        else:
            events.append(e.Started("criu", "criu 4.2.1 passes its self-test here.", at=at))
        events.append(e.Planned(4 * HOUR, 120, "a save takes 25s", HOUR, "Young/Daly", at=at))
        for hour in range(4):
            number, at = number + 1, at + HOUR - 40
            size = (2 << 30) + (number << 24)
            new, files = (size if number == 1 else size // 8), (f"packs/{number:08}-0.pack",)
            pause_s = 6 + number % 3
            events.append(
                e.Saved(number, number * HOUR, 3, size, pause_s, 25, size, new, files, at=at)
            )
            if allocation and not hour:
                events.append(e.Proven(number - 1, "restore", at=at))
            if number > 5:
                events.append(e.Removed((number - 5,), at=at))
        events.append(e.Ended("queued", used_s=4 * HOUR, stopped_at=number, at=(at := at + 20)))
    return events
