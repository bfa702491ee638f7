"""Parameters from Optuna's TPE. The study is made anew each time, so there is none to store."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

from ckptorch.spec.model import Dimension, Sweep
from ckptorch.sweep.space import Params, spell
from ckptorch.sweep.trials import Trial


def suggest(sweep: Sweep, trials: Sequence[Trial], index: int) -> Params:
    optuna = importlib.import_module("optuna")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {name: _distribution(optuna, each) for name, each in sweep.space.items()}
    seed = (sweep.seed * 100_003 + index) % 2**32
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for trial in trials:
        if trial.losses and not trial.wants_to_run:
            params = {name: _read(sweep.space[name], text) for name, text in trial.params.items()}
            loss = math.inf if trial.closed and trial.closed.exit_code else trial.losses[trial.step]
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=space, value=loss)
            )
    suggested = study.ask(space).params
    return {
        name: spell(value, each) if isinstance(value := suggested[name], float) else str(value)
        for name, each in sweep.space.items()
    }


def _distribution(optuna: Any, dimension: Dimension) -> Any:
    kinds = optuna.distributions
    if dimension.kind in ("choice", "grid"):
        return kinds.CategoricalDistribution(dimension.values)
    if dimension.kind == "int":
        return kinds.IntDistribution(*map(int, dimension.values))
    return kinds.FloatDistribution(*map(float, dimension.values), log=dimension.kind != "uniform")


def _read(dimension: Dimension, text: str) -> str | float:
    if dimension.kind in ("choice", "grid"):
        return text
    low, high = map(float, dimension.values)
    return int(text) if dimension.kind == "int" else min(max(float(text), low), high)
