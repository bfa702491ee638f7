"""The warm-up's arithmetic, against worked examples and against what CmdStan arrives at."""

import json

import pytest

from ckptorch_stan.adaptation import Moments, windows
from ckptorch_stan.arguments import parse
from ckptorch_stan.chain import Chain, Progress
from ckptorch_stan.stan_csv import Reader, unconstrained_part
from support.stan_fits import run_plainly


def progress_of(arguments="", chain=None):
    chain = chain or Chain(1, columns=["accept_stat__", "stepsize__"])
    return Progress(parse(["./m", "sample", *arguments.split()]), chain)


def warm(progress, iterations):
    """The position is the iteration's number, and the step size a thousandth of it."""
    for _ in range(iterations):
        number = progress.chain.warmed + 1
        progress.add_warmup([0.8, number / 1000], [number])


def variance_of_consecutive(count):
    return count / (count + 5) * count * (count + 1) / 12 + 1e-3 * 5 / (count + 5)


def test_default_windows():
    found = windows(1000, 75, 25, 50)
    assert [found[0].start, *(window.stop for window in found)] == [75, 100, 150, 250, 450, 950]


def test_regularised_covariance_far_from_the_origin():
    moments = Moments.empty(2, dense=True)
    for x, y in [(1, 2), (2, 1), (3, 6), (4, 3), (5, 8)]:
        moments.add([1e9 + x, y])
    first, second = moments.covariance()
    assert [*first, *second] == pytest.approx([1.2505, 1.75, 1.75, 4.2505])


def test_stopped_at_301_it_goes_on_from_draws_151_to_250_with_a_window_of_200():
    progress = progress_of()
    progress.begin_segment()
    warm(progress, 301)
    chain = progress.resume_point()
    assert (chain.warmed, chain.position) == (250, [0.8, 0.25])
    assert chain.inverse_metric == pytest.approx([variance_of_consecutive(100)])
    expected = {"num_warmup": "750", "init_buffer": "0", "window": "200", "stepsize": "0.25"}
    assert progress_of("", chain).begin_segment().items() >= expected.items()


def test_a_window_longer_than_an_allocation_is_put_together_from_its_parts():
    progress = progress_of()
    warm(progress, 250)
    for reached in (320, 390):
        progress = progress_of("", progress.resume_point())
        progress.begin_segment()
        warm(progress, 70)
        assert progress.resume_point().warmed == reached
    assert progress.begin_segment()["num_warmup"] == "60"
    warm(progress, 60)
    assert progress.chain.inverse_metric == pytest.approx([variance_of_consecutive(200)])
    assert progress.begin_segment()["window"] == "500"


def test_a_window_of_one_draw_is_kept_from_cmdstan():
    settings = progress_of("num_warmup=151").begin_segment()
    assert (settings["num_warmup"], settings["window"]) == ("100", "0")


def test_no_two_segments_of_a_hundred_chains_share_a_stream():
    chains = [progress_of("", Chain(number)) for number in range(100)]
    streams = {int(chain.begin_segment()["id"]) for chain in chains for _ in range(2500)}
    assert len(streams) == 250_000 and max(streams) < 2**31


def replay(stan_command, directory, arguments):
    """The chain after following a plain run's warm-up, and what CmdStan adapted to."""
    output = "output sig_figs=17 diagnostic_file=d.csv"
    words = stan_command("eight_schools", f"num_samples=0 save_warmup=1 {arguments} {output}")
    run_plainly(words, directory)
    reader = Reader()
    reader.feed((directory / "d.csv").read_bytes())
    progress = Progress(parse(words), Chain(1, columns=reader.columns))
    progress.begin_segment()
    for row in reader.rows:
        progress.add_warmup(row, row[unconstrained_part(reader.columns)])
    return progress.chain, json.loads((directory / "output_metric.json").read_text())


@pytest.mark.parametrize("metric", ["diag_e", "dense_e"])
@pytest.mark.parametrize(
    "schedule",
    [
        (1000, 75, 25, 50),
        (150, 75, 25, 50),
        (152, 75, 25, 50),  # A last window of two draws.
        (299, 75, 25, 50),
        (300, 75, 25, 50),  # Where the third window just fits, Stan stretches the second.
        (301, 75, 25, 50),
        (20, 0, 3, 1),
    ],
)
def test_metric_is_cmdstans(stan_command, tmp_path, metric, schedule):
    arguments = "num_warmup={} adapt save_metric=1 init_buffer={} window={} term_buffer={}"
    arguments = f"{arguments.format(*schedule)} algorithm=hmc metric={metric}"
    chain, adapted = replay(stan_command, tmp_path, arguments)
    for ours, theirs in zip(chain.inverse_metric, adapted["inv_metric"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-9)


@pytest.mark.parametrize(
    "arguments",
    [
        "num_warmup=149 adapt save_metric=1",
        "num_warmup=19 adapt save_metric=1 init_buffer=1 window=5 term_buffer=1",
        "num_warmup=60 adapt save_metric=1 init_buffer=0 window=0 term_buffer=0 algorithm=hmc"
        " metric=unit_e",
        "adapt save_metric=1 delta=0.9 gamma=0.1 kappa=0.6 t0=5 algorithm=hmc metric=unit_e"
        " stepsize=0.3 stepsize_jitter=0.5",
    ],
)
def test_without_windows_only_the_step_size_adapts_and_is_cmdstans(
    stan_command, tmp_path, arguments
):
    chain, adapted = replay(stan_command, tmp_path, arguments)
    assert chain.stepsize == pytest.approx(adapted["stepsize"], rel=1e-9)
    assert (chain.inverse_metric, adapted["inv_metric"]) == (None, [1] * 10)
