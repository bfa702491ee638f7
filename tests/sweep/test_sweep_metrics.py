"""How a sweep reads a metric from a trial's output."""

import math

import pytest

from ckptorch.spec.model import Metric
from ckptorch.sweep.metrics import Reader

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
