"""What steers a sweep. A policy is pure: it looks at the trials, and says what is to happen."""

from ckptorch.spec.model import Sweep
from ckptorch.sweep.policies.asha import Asha, rungs
from ckptorch.sweep.policies.base import Exhaustive, Policy
from ckptorch.sweep.policies.median import Median
from ckptorch.sweep.policies.pbt import Pbt


def policy_for(sweep: Sweep) -> Policy:
    settings = sweep.policy
    match settings.name:
        case "none":
            return Exhaustive(sweep.trials)
        case "median":
            return Median(sweep.trials, settings.grace_steps, settings.max_steps)
        case "asha":
            return Asha(sweep.trials, rungs(settings), settings.eta)
        case "pbt":
            return Pbt(sweep.trials, settings.interval, settings.max_steps, sweep.seed)
