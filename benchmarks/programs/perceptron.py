"""Trains a two-layer network by SGD for the given epochs, with the values in $CKPTORCH_PARAMS."""

import json
import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy as np

params = json.loads(Path(os.environ["CKPTORCH_PARAMS"]).read_text())
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, dtype=np.float32)


def predict(inputs):
    hidden = np.maximum(inputs @ first, 0)
    scores = hidden @ second
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


features = normal(105_000, 32)
labels = (np.tanh(features @ normal(32, 32) / 4) @ normal(32, 10)).argmax(axis=1)
truth = np.eye(10, dtype=np.float32)[labels]
first, second = normal(32, 1024) / 6, normal(1024, 10) / 32

for epoch in range(1, int(sys.argv[1]) + 1):
    for batch in random.permutation(100_000).reshape(-1, 16):
        hidden, chances = predict(features[batch])
        error = (chances - truth[batch]) / len(batch)
        back = (error @ second.T) * (hidden > 0)
        second -= params["lr"] * (hidden.T @ error + params["weight_decay"] * second)
        first -= params["lr"] * (features[batch].T @ back + params["weight_decay"] * first)
    chances = (predict(features[100_000:])[1] * truth[100_000:]).sum(axis=1)
    print(f"epoch={epoch} val/loss={-np.log(chances + 1e-12).mean():.5f}")
