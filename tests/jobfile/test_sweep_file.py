"""Sweep files, and the messages for mistakes in them."""

import pytest

from ckptorch.errors import InputError
from ckptorch.jobfile.sweep_file import load_sweep
from ckptorch.sweep.trial_jobs import sampled_spec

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


def test_tpe_without_optuna_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptorch.jobfile.sweep_file.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install optuna$"):
        load(tmp_path, sampler="tpe")
