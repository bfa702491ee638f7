"""Looking at a job's workers, and killing them."""

from contextlib import suppress

import psutil


def log(user, rank, name="job"):
    path = user.job_dir(name) / "workers" / str(rank) / "stdout"
    return path.read_text() if path.exists() else ""


def wait_for_all(user, text, count, name="job"):
    user.until(lambda: all(text in log(user, rank, name) for rank in range(count)), repr(text))


def process_of(user, rank):
    """The worker's own program. An engine's helpers have its variables too, but no preload."""
    for process in user.processes():
        with suppress(psutil.Error):
            env, is_wrapper = process.environ(), process.name().endswith(("launcher", "sh"))
            if env.get("RANK") == str(rank) and "LD_PRELOAD" in env and not is_wrapper:
                return process
    return None


def kill(user, rank):
    """Returns once the death is on record."""
    deaths = len(user.events("setback"))
    user.until(lambda: process_of(user, rank), f"worker {rank}").kill()
    user.wait_for_events("setback", deaths + 1)


def each(status, field):
    return [worker[field] for worker in status["workers"]]
