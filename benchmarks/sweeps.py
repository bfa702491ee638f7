"""Best value against CPU seconds for each policy, on a grid of real training runs.

The seed decides the order in which the trials come. A full search does not depend on that, so it
runs once. CPU seconds are those of every process: trials, checkpoints, supervisors and controller.
"""

import argparse
import itertools
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import optuna
from rig import PROGRAMS, User

from ckptorch.sandbox import linux

TRAIN = PROGRAMS / "perceptron.py"
GRID = {"lr": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3], "weight_decay": [1e-5, 1e-3, 1e-2]}
PARALLEL = 2


def shuffled(seed: int) -> dict[str, list[float]]:
    chance = random.Random(seed)
    return {name: chance.sample(values, len(values)) for name, values in GRID.items()}


def with_ckptorch(user: User, seed: int, epochs: int, policy: dict[str, object]) -> float:
    sweep = {
        "job": {"command": [sys.executable, str(TRAIN), epochs], "scheduler": "local"},
        "space": {name: {"grid": values} for name, values in shuffled(seed).items()},
        "metric": {"name": "val/loss", "step": "epoch"},
        "policy": {"max_steps": epochs, **policy},
        "parallel": PARALLEL,
    }
    (user.dir / "job.yaml").write_text(json.dumps(sweep))
    if user.start("sweep", "job.yaml", "--wait").wait():
        raise SystemExit(user.log())
    return user.status()["best"]["value"]


def with_optuna(user: User, seed: int, epochs: int) -> float:
    grid, latest = shuffled(seed), {}
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]

    def objective(trial: optuna.Trial) -> float:
        params = user.dir / f"{trial.number}.json"
        params.write_text(json.dumps(points[trial.number]))
        env = {**os.environ, "CKPTORCH_PARAMS": str(params)}
        argv = [sys.executable, "-u", TRAIN, str(epochs)]
        with subprocess.Popen(
            argv, cwd=user.dir, env=env, stdout=subprocess.PIPE, text=True
        ) as run:
            for line in run.stdout:
                epoch, latest[trial.number] = map(float, re.findall(r"=(\S+)", line))
                trial.report(latest[trial.number], int(epoch))
                if epoch < epochs and trial.should_prune():
                    run.kill()
                    raise optuna.TrialPruned
        return latest[trial.number]

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=epochs // 27, reduction_factor=3)
    optuna.create_study(pruner=pruner).optimize(objective, len(points), n_jobs=PARALLEL)
    return min(value for value in latest.values() if value == value)


def measured(search, *arguments) -> tuple[float, float]:
    def cpu_s() -> float:
        with suppress(ChildProcessError):
            while True:
                os.wait()
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory(prefix="sweeps-") as root:
        before = cpu_s()
        best = search(User(Path(root)), *arguments)
        return best, cpu_s() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=27, help="a multiple of 27")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    linux.adopt_orphans()  # Background jobs count only once they have been waited for.
    epochs, first_rung = options.epochs, options.epochs // 27
    full_best, full_s = measured(with_ckptorch, 0, epochs, {"name": "none"})
    trials = len(list(itertools.product(*GRID.values())))
    print(f"{trials} trials of {full_s / trials:.0f} CPU s each\n")
    print("| policy | best value, by seed | above the full search | CPU s, by seed | share |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| none | {full_best:.4f} | | {full_s:.0f} | |", flush=True)
    searches = {
        "asha": (with_ckptorch, {"name": "asha", "min_steps": first_rung, "eta": 3}),
        "Optuna's successive halving": (with_optuna,),
        "median": (with_ckptorch, {"name": "median", "grace_steps": first_rung}),
    }
    for name, (search, *policy) in searches.items():
        runs = [measured(search, seed, epochs, *policy) for seed in range(options.seeds)]
        bests, costs = zip(*runs, strict=True)
        print(
            f"| {name} | {', '.join(f'{best:.4f}' for best in bests)} "
            f"| {statistics.mean(bests) / full_best - 1:.1%} "
            f"| {', '.join(f'{cost:.0f}' for cost in costs)} "
            f"| {statistics.mean(costs) / full_s:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
