"""What a sweep reads: its file, its trials' output, and the values for their commands."""

import math
import subprocess

import pytest

from ckptorch.errors import InputError
from ckptorch.jobfile.placeholders import fill_command
from ckptorch.jobfile.sweep_file import load_sweep
from ckptorch.spec.model import Metric
from ckptorch.sweep.metrics import Reader
from ckptorch.sweep.trial_jobs import sampled_spec

LOSS = Metric("val/loss", step="epoch")


@pytest.mark.parametrize(
    ("metric", "text", "points"),
    [
        (LOSS, "epoch=1 loss=9 val/loss=0.5 my-val/loss=7 val/loss2=8\n", {1: 0.5}),
        (LOSS, "Epoch 3/10\nval/loss: 1e-3, acc: 1\n", {3: 0.001}),
        (LOSS, '{"epoch": 2, "val": {"loss": -4}}\n{"epoch": 3, "val/loss": 5}\n', {2: -4, 3: 5}),
        (LOSS, "{'val/loss': 0.25, 'epoch': 1.5}\n", {1.5: 0.25}),
        (LOSS, "epoch: 1 val/loss=3\repoch: 1 \x1b[1mval/loss\x1b[0m=2\r\n", {1: 2}),
        (LOSS, "val/loss=3\n", {}),
        (LOSS, "{'epoch': np.int64(2), 'val/loss': np.float64(0.5)}\n", {2: 0.5}),
        (LOSS, "{'val/loss': '0.25', 'epoch': '3'}\n", {3: 0.25}),
        (LOSS, "Epoch 3\nwrote epoch-3.pt\nval/loss=1\n", {3: 1}),
        (Metric("loss"), "val/loss=9\nloss = 3\nloss: tensor(2.)\nloss: info\n", {1: 3, 2: 2}),
        (Metric("val-rmse"), "[0]\ttrain-rmse:5\tval-rmse:6\n[50]\tval-rmse:2\n", {0: 6, 50: 2}),
        (Metric("x", pattern=r"after (?P<step>\d+): (\S+)"), "after 4: 7.5\n", {4: 7.5}),
        (Metric("x", pattern=r"error is (\S+)%"), "error is 5%\nerror is n/a%\n", {1: 5}),
    ],
)  # fmt: skip
def test_formats(tmp_path, metric, text, points):
    (tmp_path / "out").write_text(text, newline="")
    assert Reader(tmp_path / "out", metric).read() == points


def test_nan_is_a_value(tmp_path):
    (tmp_path / "out").write_text('loss=nan\nloss: -NaN\n{"loss": NaN}\n{"loss": null}\n')
    assert (
        list(map(math.isnan, Reader(tmp_path / "out", Metric("loss")).read().values()))
        == [True] * 4
    )


def test_a_partial_line_waits_and_a_rolled_back_step_counts_once(tmp_path):
    path = tmp_path / "out"
    reader = Reader(path, Metric("loss"))
    assert reader.read() == {}
    path.write_text("loss=9\nloss=8\nloss=0.")
    assert reader.read() == {1: 9, 2: 8}
    path.write_text("loss=9\nloss=7\nloss=0.5\nloss=0.25")
    assert reader.read() == {1: 9, 2: 7, 3: 0.5}
    assert reader.read(to_the_end=True) == {4: 0.25}


@pytest.mark.parametrize("value", ["0.5", "", "a b", 'it\'s "$(touch x)" `touch y` \\ {v};*'])
@pytest.mark.parametrize(
    "word", ["a{v}b", "'a{v}b'", '"a{v}b"', "\"$(printf %s 'a'{v}b)\"", "a\"\"''{v}\\b"]
)
def test_values_reach_the_shell_as_text(tmp_path, word, value):
    command = fill_command(f"v=1; printf '%s|' \"it's\" {word} ${{v}} {{other}}", {"v": value})
    printed = subprocess.check_output(["bash", "-c", command], cwd=tmp_path, text=True)
    assert printed == f"it's|a{value}b|1|{{other}}|"


@pytest.mark.parametrize(
    "command",
    [
        "# it's a comment {v}\nprintf %s {v}",
        "true # one \" or ` \\\nprintf %s '{v}'",
        "a=b#'c'; : $# $'\\''; printf %s $'{v}'",
        "cat <<<'' >/dev/null; : \"$'\" '$'; printf %s {v}",
        ("/bin/sh", "-ec", "printf %s {v}"),
        ("sh", "-c", 'printf %s "$0"', "{v}"),
    ],
)
def test_values_stay_text_in_a_longer_script(tmp_path, command):
    value = "a'\ntouch x; \\n $(touch y)"
    filled = fill_command(command, {"v": value})
    argv = ["bash", "-c", filled] if isinstance(filled, str) else filled
    assert subprocess.check_output(argv, cwd=tmp_path, text=True) == value


GOOD = {
    "job": "{command: 'train {lr} {depth}', walltime: 4:00:00}",
    "space": "{lr: {loguniform: [1e-4, 1e-1]}, depth: {grid: [3, 1.10]}}",
    "metric": "loss",
}


def load(tmp_path, *overrides, **keys):
    lines = (f"{key}: {value}\n" for key, value in (GOOD | keys).items())
    (tmp_path / "tune.yaml").write_text("".join(lines))
    return load_sweep(tmp_path / "tune.yaml", overrides)


def test_a_sweep_file(tmp_path):
    spec = load(tmp_path, "job.resources.memory=1G", controller="{scheduler: slurm}")
    sweep = spec.sweep
    assert (spec.name, spec.scheduler, sweep.job.scheduler) == ("tune", "slurm", "auto")
    assert (sweep.trials, sweep.space["depth"].values) == (2, ("3", "1.10"))
    assert (sweep.job.walltime_s, sweep.job.resources.memory_bytes) == (14400, 1 << 30)


def test_values_reach_all_that_names_a_trials_files(tmp_path):
    job = """{command: a, setup: 'mkdir {id}', workers: {count: 2, leader: 'b {depth}'},
        checkpoint: {files: ['{id}/*']}, htcondor: {outputs: ['{id}.pt']}}"""
    spec = sampled_spec("t", load(tmp_path, job=job).sweep, 0)
    assert (spec.setup, spec.workers.leader) == ("mkdir t-000", "b 3")
    assert (spec.checkpoint.files, spec.htcondor.outputs) == (("t-000/*",), ("t-000.pt",))


@pytest.mark.parametrize("file", ["{id}.log", "{lr}.log", "{depth}.log"])
def test_a_metric_file_may_be_named_by_whatever_tells_trials_apart(tmp_path, file):
    load(tmp_path, metric=f"{{name: loss, file: '{file}'}}")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"space": "{lr: {loguniform: [0, 1]}}"}, "tune.yaml:2.*above 0"),
        ({"space": "{lr: {uniform: [2, 1]}}"}, "not below"),
        ({"space": "{lr: {unifrom: [0, 1]}}"}, "Did you mean 'uniform'"),
        ({"space": "{lr: {int: [1.5, 3]}}"}, "two whole numbers"),
        ({"space": "{lr: [1, 2]}"}, "choice"),
        ({"space": "{lr: {uniform: [0, 1]}}"}, "trials: 20"),
        ({"metric": "{name: a, pattern: '('}"}, "regular expression"),
        ({"metric": "{goal: max}"}, "no metric"),
        ({"policy": "asha"}, "max_steps"),
        ({"policy": "{name: median, eta: 3}"}, "is for asha"),
        ({"policy": "{name: pbt, mutable: lrr}"}, "Did you mean 'lr'"),
        ({"job": "{command: 'train {lr} {dpth}'}"}, "Did you mean 'depth'"),
        ({"job": "{walltime: 1h}"}, "no command"),
        ({"metric": "{name: a, file: log}"}, "same file"),
        ({"metric": "{name: a, file: '{depth}.log'}", "trials": 3}, "same file"),
        ({"job": "{command: 'a `b {x}`'}", "space": "{x: {grid: [a b]}}"}, ":2.*job.env"),
        ({"job": '{command: "a <<E\\n{x}\\nE"}', "space": "{x: {grid: [$(a)]}}"}, "job.env"),
        ({"job": "{command: a, htcondor: {transfer: true}}", "policy": "pbt"}, "shared file"),
        ({"paralel": "3"}, "Did you mean 'parallel'"),
    ],
)
def test_mistakes_are_explained(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        load(tmp_path, **keys)
