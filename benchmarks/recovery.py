"""How long a killed worker costs: a recovery by ckptorch, beside a restart of everything.

Distributed XGBoost with three workers is saved at one round, and loses a worker at a later one.
The restart waits in no queue, which on a cluster it would.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from rig import User

from support import workers

SAVED_AT, KILLED_AT, REPEATS = 100, 120, 3
_SETTINGS = ("scheduler=local", "walltime=1h", "checkpoint={every: never, rehearse: never}")


def lose_a_worker(user: User, *, recover: bool) -> tuple[float, float]:
    """Seconds until it computes again, and until it is back at the round where it was."""
    user.copy_example("workers-xgboost")
    submit = ["submit", "job.yaml", "--name=job", *(f"--set={each}" for each in _SETTINGS)]
    user(*submit, f"--set=limits.retries={int(recover)}")
    user.wait_for_output(f"[{SAVED_AT}]")
    if recover:
        user("checkpoint", "job")
    user.wait_for_output(f"[{KILLED_AT}]")
    began = time.monotonic()
    workers.kill(user, 1)
    if recover:
        user.wait_for_events("restored")
    else:
        user.wait_for_events("ended")
        user(*submit)
        user.until(
            lambda: len(user.events("started")) > 1 and f"[{KILLED_AT}]" not in user.stdout(),
            "a start",
        )
        user.wait_for_output("[0]")
    running_s = time.monotonic() - began
    user.wait_for_output(f"[{KILLED_AT}]")
    back_s = time.monotonic() - began
    user("cancel", "job")
    return running_s, back_s


def main() -> int:
    print("| after a worker is killed | computing again, s | back where it was, s |")
    print("| --- | --- | --- |")
    for label, recover in (("the group is rolled back", True), ("everything restarts", False)):
        times = []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory(prefix="recovery-") as root:
                times.append(lose_a_worker(User(Path(root)), recover=recover))
        cells = (
            f"{statistics.median(s):.1f} ({min(s):.1f}-{max(s):.1f})"
            for s in zip(*times, strict=True)
        )
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
