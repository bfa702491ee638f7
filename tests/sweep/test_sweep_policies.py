"""Worked examples. A trial is written as its losses at steps 1, 2, 3..."""

import math
from collections import Counter
from random import Random

import pytest

from ckptorch.spec.model import Dimension, JobSpec, Metric, Policy, Sweep
from ckptorch.sweep import sampling
from ckptorch.sweep.policies import New
from ckptorch.sweep.policies.asha import Asha, rungs
from ckptorch.sweep.policies.median import Median
from ckptorch.sweep.policies.pbt import Pbt
from ckptorch.sweep.trials import Allowed, Closed, Dismissed, Trial, typed


def trial(name, *losses, until=None, **fields):
    return Trial(name, until=until, losses=dict(enumerate(losses, 1)), **fields)


def ended(name, *losses, state="completed", until=None):
    return trial(name, *losses, until=until, closed=Closed(name, state, None, 0, 0))


def decide(policy, *trials, free=True):
    return list(policy.decide(trials, slot_is_free=free))


# Their running averages at step 2 are 3, 5 and 7. Their later steps must not count.
PEERS = [ended("a", 4, 2, 0), ended("b", 6, 4, 0), ended("c", 8, 6, 0)]


@pytest.mark.parametrize(
    ("losses", "peers", "grace", "is_stopped"),
    [
        ((9, 5.1), PEERS, 2, True),
        ((9, 5), PEERS, 2, False),
        ((4, 9), PEERS, 2, False),  # Its best counts, not its latest.
        ((9, 9), PEERS, 3, False),
        ((9, 9), PEERS[:2], 1, False),
        ((9, 9), [*PEERS[:2], ended("c", 1)], 1, False),  # That one never got so far.
        ((math.inf, math.inf), PEERS, 1, True),
        ((9, 9), [*PEERS[:2], ended("c", 1e308, 1e308)], 1, True),
    ],
)
def test_median(losses, peers, grace, is_stopped):
    decisions = decide(Median(0, grace), *peers, trial("x", *losses))
    assert [each.id for each in decisions] == ["x"] * is_stopped


def test_rungs_end_below_the_last_step():
    assert rungs(Policy("asha", min_steps=1, max_steps=27, eta=3)) == (1, 3, 9)
    assert rungs(Policy("asha", min_steps=5, max_steps=21, eta=2)) == (5, 10, 20)


ASHA = Asha(total=81, rungs=(1, 3, 9), eta=3)


def at_first_rung(*losses):
    return [trial(f"t{loss}", loss, until=1) for loss in losses]


def test_asha_starts_trials_until_a_rung_has_a_top_third():
    assert decide(ASHA, *at_first_rung(2, 1)) == [New(1)]
    assert decide(ASHA, *at_first_rung(2, 1, 3)) == [Allowed("t1", 3)]
    assert decide(ASHA, *at_first_rung(2, 1, 3), free=False) == []


def test_asha_promotes_a_trial_once_and_a_better_latecomer_too():
    promoted = trial("p", 2, until=3)
    assert decide(ASHA, promoted, *at_first_rung(3, 4)) == [New(1)]
    assert decide(ASHA, promoted, *at_first_rung(3, 4, 1)) == [Allowed("t1", 3)]


def test_asha_prefers_the_highest_rung_and_ranks_by_the_value_there():
    second = [trial(f"s{loss}", 10 - loss, 5, loss, until=3) for loss in (3, 2, 4)]
    assert decide(ASHA, *at_first_rung(0), *second) == [Allowed("s2", 9)]


def test_asha_does_not_count_a_trial_that_only_ran_on_past_its_rung():
    overrun = [trial(f"o{loss}", loss, 0, 0, until=1) for loss in (7, 8)]
    assert decide(ASHA, trial("s", 1, 1, 1, until=3), *overrun) == [New(1)]


def test_asha_never_promotes_a_failure_or_a_nan():
    assert decide(ASHA, ended("f", 0, state="failed", until=1), *at_first_rung(1, 2)) == [New(1)]
    assert decide(ASHA, *at_first_rung(math.inf, math.inf, math.inf)) == [New(1)]


def test_asha_dismisses_those_that_no_later_trial_could_lift_into_the_top():
    decisions = decide(Asha(6, (1, 3), 3), *at_first_rung(4, 1, 3, 2))
    assert [(type(each), each.id) for each in decisions] == [(Dismissed, "t3"), (Dismissed, "t4")]


def test_asha_finishes_the_best_of_too_few_trials():
    assert decide(Asha(1, (1, 3), 3), trial("a", 1, 1, 1, until=3)) == [Allowed("a", None)]


PBT = Pbt(population=8, interval=2, max_steps=10, seed=0)


def test_pbt_replaces_the_bottom_quarter_by_clones_of_the_top():
    assert decide(PBT) == [New(2)] * 8
    trials = [trial(f"t{n}", 9 - n, n, until=2, is_paused=True) for n in range(8)]
    trials[3].losses |= {3: -1, 4: -1}  # It ran on, which neither helps it nor is lost.
    decisions = decide(PBT, *trials)
    assert [each.id for each in decisions if isinstance(each, Dismissed)] == ["t6", "t7"]
    assert {each.parent.id for each in decisions if isinstance(each, New)} <= {"t0", "t1"}
    assert [each.until for each in decisions if not isinstance(each, Dismissed)] == [6] * 8


def test_pbt_waits_until_every_trial_rests_in_a_checkpoint():
    assert decide(PBT, trial("a", 1, 1, until=2, is_paused=True), trial("b", 2, 2, until=2)) == []


def test_pbt_does_not_clone_a_trial_that_stopped_unsaved():
    trials = [trial(f"t{n}", n, n, until=2, is_paused=True, lost_work=n == 0) for n in range(8)]
    assert [each.parent.id for each in decide(PBT, *trials) if isinstance(each, New)] == ["t1"] * 2


def test_a_narrow_range_is_kept_to_and_used():
    dimensions = {"beta": Dimension("uniform", ("0.999999", "0.9999999"))}
    sweep = Sweep(JobSpec("j", "true", "/"), dimensions, Metric("m"), 20)
    drawn = {float(sampling.sample(sweep, index)["beta"]) for index in range(20)}
    assert len(drawn) == 20 and 0.999999 <= min(drawn) < max(drawn) <= 0.9999999


def test_a_clones_parameter_is_resampled_one_time_in_four_and_otherwise_scaled():
    dimensions = {"x": Dimension("uniform", ("0", "1000")), "fixed": Dimension("int", ("1", "9"))}
    chance = Random(0)
    clones = [
        sampling.perturb(dimensions, {"x": "10", "fixed": "5"}, ["x"], chance) for _ in range(4000)
    ]
    seen = Counter(clone["x"] for clone in clones)
    assert [seen["8"] / 4000, seen["12"] / 4000] == pytest.approx([0.375, 0.375], abs=0.025)
    assert {clone["fixed"] for clone in clones} == {"5"}


def test_samples_cover_the_grid_and_follow_the_seed():
    dimensions = {
        "a": Dimension("grid", ("1", "010")),
        "lr": Dimension("loguniform", ("1e-4", "1e-1")),
        "b": Dimension("grid", ("x", "y", "z")),
    }

    def samples(seed):
        sweep = Sweep(JobSpec("j", "true", "/"), dimensions, Metric("m"), 600, seed=seed)
        return [sampling.sample(sweep, index) for index in range(600)]

    assert len({(each["a"], each["b"]) for each in samples(0)[:6]}) == 6
    assert samples(0) == samples(0) != samples(1)
    decades = Counter(math.floor(math.log10(float(each["lr"]))) for each in samples(0))
    assert decades.keys() == {-4, -3, -2} and min(decades.values()) > 160
    assert typed({"a": "010", "b": "1e-3", "c": "true"}) == {
        "a": "010",
        "b": 0.001,
        "c": True,
    }
