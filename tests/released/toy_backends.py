"""A third party's scheduler and engine, written against the release. Never update them."""

import json
import os
from pathlib import Path

from ckptorch.engine import Installation, Objection
from ckptorch.errors import InputError
from ckptorch.scheduler import MARK, Finding, Outlook, shown_id


def queue():
    """A folder with one file for each request. Whoever runs a request deletes its file."""
    return Path(os.environ["TOY_QUEUE"])


class ToyAllocation:
    jitter_s = 0.0

    def __init__(self, scheduler_id):
        self.id = scheduler_id

    def outlook(self):
        is_evicted = (queue() / f"{shown_id(self.id)}.evict").exists()
        return Outlook(3600.0, "evicted" if is_evicted else None, next_poll_s=0.1)

    def requeue(self, submission):
        return ToyScheduler().submit(submission)


class ToyScheduler:
    priority = -1

    def unavailable(self):
        return None

    def diagnose(self):
        return [Finding(True, "the toy queue works")]

    def describe(self, submission):
        spec = submission.spec
        return f"toy job {spec.name}: {spec.resources.cpus} CPUs for {spec.walltime_s:.0f} s\n"

    def submit(self, submission):
        if submission.spec.resources.gpus:
            raise InputError("The toy queue has no GPUs.")
        number = os.urandom(4).hex()
        request = {
            "id": f"{number}{MARK}{submission.ticket}",
            "command": submission.command,
            "log": str(submission.log),
            "description": self.describe(submission),
        }
        (queue() / f"{number}.json").write_text(json.dumps(request))
        return request["id"]

    def query(self, ids):
        return {each: "queued" for each in ids if (queue() / f"{shown_id(each)}.json").exists()}

    def cancel(self, scheduler_id):
        (queue() / f"{shown_id(scheduler_id)}.json").unlink(missing_ok=True)

    def enclosing_allocation(self, spec):
        return ToyAllocation(os.environ["TOY_JOB"]) if "TOY_JOB" in os.environ else None


class ToySession:
    """Saves only a count of the restores. A restore starts the command again with that count."""

    def __init__(self, stage):
        self._stage = stage
        self._restores = 0

    def start(self):
        self._stage.launch(env={"TOY_RESTORES": str(self._restores)})

    def restore(self, image, timeout):
        self._restores = int(b"".join(image.stream("restores"))) + 1
        self.start()

    def freeze(self, image, timeout):
        (self._stage.image / "restores").write_text(str(self._restores))
        image.add_directory(self._stage.image)

    def thaw(self):
        pass

    def poll(self):
        return self._stage.exit_status()


class ToyEngine:
    priority = None
    images_processes = False
    is_exact = False
    advice = "It needs nothing."

    def installations(self, env):
        return [Installation("toy", "1.0")]

    def can_restore(self, saved_by, version):
        return saved_by == version

    def objection(self, spec, traits):
        return Objection("it runs no workers", fatal=True) if spec.workers else None

    def session(self, stage):
        return ToySession(stage)
