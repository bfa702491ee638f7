"""A group on several nodes: its private network beside the nodes' own, and what a loss costs.

    python benchmarks/collectives.py [network] [recovery]

The nodes are network namespaces on this machine, under a real SLURM. Each runs one worker.
"""

import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig import PROGRAMS

from support import collectives, workers
from support.jobs import EXAMPLES
from support.slurm_network import NetworkedSlurmCluster, NetworkedUser

REPEATS = 3
ROUNDS_BY_ROWS = {20_000: 200, 200_000: 60, 1_000_000: 25}
ALL_ROWS, SAVED_AT, LOST_AT = 2_000_000, 200, 240
_TRACKER = [sys.executable, str(EXAMPLES / "workers-xgboost/tracker.py")]


@contextmanager
def new_user() -> Iterator[NetworkedUser]:
    with tempfile.TemporaryDirectory() as root, NetworkedSlurmCluster() as cluster:
        user = NetworkedUser(Path(root, "user"), cluster)
        try:
            yield user
        finally:
            user.lose_node()


def booster(rows: int, rounds: int) -> list[str]:
    return [sys.executable, str(PROGRAMS / "booster.py"), str(rows), str(rounds)]


def spread(values: list[float], digits: int) -> str:
    middle, least, most = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({least:.{digits}f}-{most:.{digits}f})"


def on_both_networks(command: list[str], leader: list[str] | None) -> list[list[str]]:
    """Rank 0's outputs on the nodes' own network, and on the private one. They take turns."""
    own, private = [], []
    for _ in range(REPEATS):
        with new_user() as user:
            own.append(workers.run_plainly(user, command, leader, ["n1", "n2"])[0])
            crew = {"count": 2, "nodes": 2, "recovery": "group", "leader": leader}
            user.submit(command, workers=crew)
            while not user.events("ended"):
                time.sleep(1)  # A closer watch would take the job's cores.
            private.append(user.stdout())
    return [own, private]


def print_row(label: str, own: list[float], private: list[float], digits: int) -> None:
    ratio = statistics.median(private) / statistics.median(own)
    print(f"| {label} | {spread(own, digits)} | {spread(private, digits)} | {ratio:.2f}x |")


def round_ends(output: str) -> dict[int, float]:
    return {int(number): float(at) for number, at in re.findall(r"round (\d+) at (\S+)\n", output)}


def milliseconds_per_round(output: str) -> float:
    ends = round_ends(output)
    return 1000 * (ends[max(ends)] - ends[0]) / max(ends)


def network() -> None:
    print("| | the nodes' own network | the private network | ratio |\n| --- | --- | --- | --- |")
    outputs = on_both_networks([sys.executable, str(PROGRAMS / "wire.py")], None)
    for column, (label, scale) in enumerate((("round trip, µs", 1e6), ("bandwidth, MB/s", 1e-6))):
        print_row(label, *([scale * float(o.split()[column]) for o in each] for each in outputs), 0)
    for rows, rounds in ROUNDS_BY_ROWS.items():
        outputs = on_both_networks(booster(rows, rounds), _TRACKER)
        times = (list(map(milliseconds_per_round, each)) for each in outputs)
        print_row(f"XGBoost's round with {rows:,} rows on each node, ms", *times, 1)


def wait_for_round(user: NetworkedUser, number: int, since: float = 0.0) -> float:
    """When it ended, the first time after `since`."""
    while (at := round_ends(user.stdout()).get(number, 0.0)) <= since:
        assert not user.events("ended"), user.log()
        time.sleep(0.1)
    return at


def losses(nodes: int) -> dict[str, tuple[float, float]]:
    """For each case, the seconds until a first round is done, and until the lost work is."""
    rows, found = ALL_ROWS // nodes, {}
    with new_user() as user:
        began, hosts = time.time(), user.cluster.nodes[:nodes]
        outputs = workers.run_plainly(user, booster(rows, LOST_AT + 1), _TRACKER, hosts)
        ends = round_ends(outputs[0])
        found["restart"] = ends[0] - began, ends[LOST_AT] - began
        crew = {"count": nodes, "nodes": nodes, "recovery": "group", "spare": 1, "leader": _TRACKER}
        user.submit(booster(rows, 10**6), workers=crew)
        wait_for_round(user, SAVED_AT)
        collectives.cut(user)
        faults = {
            "dead worker": lambda: workers.process_of(user, 1).kill(),
            "lost node": lambda: user.cluster.power_off("n2"),
        }
        for name, fault in faults.items():
            wait_for_round(user, LOST_AT)
            began = time.time()
            recovered = collectives.recover_from(user, fault)["at"]
            back = wait_for_round(user, LOST_AT, recovered)
            again = min(at for at in round_ends(user.stdout()).values() if at > recovered)
            found[name] = again - began, back - began
    return found


def recovery() -> None:
    print("| nodes | after | computing again, s | back where it was, s | ratios to the restart |")
    print("| --- | --- | --- | --- | --- |")
    for nodes in (2, 4):
        runs = [losses(nodes) for _ in range(REPEATS)]
        times = {name: [[run[name][n] for run in runs] for n in (0, 1)] for name in runs[0]}
        for name, columns in times.items():
            pairs = zip(columns, times["restart"], strict=True)
            ratios = (f"{statistics.median(a) / statistics.median(b):.2f}x" for a, b in pairs)
            cells = " | ".join(spread(each, 1) for each in columns)
            print(f"| {nodes} | {name} | {cells} | {', '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("network", "recovery"):
        {"network": network, "recovery": recovery}[name]()
