"""Fits boosted trees, and lets XGBoost print its usual log:  boost.py ROUNDS ETA DEPTH SUBSAMPLE"""

import sys

import numpy as np
import xgboost

rounds, eta, depth, subsample = sys.argv[1:]
random = np.random.default_rng(0)
features = random.normal(size=(60_000, 20))
target = np.sin(features[:, 0]) + features[:, 1] * features[:, 2] + random.normal(size=60_000)
train = xgboost.DMatrix(features[:50_000], target[:50_000])
held_out = xgboost.DMatrix(features[50_000:], target[50_000:])
settings = {"eta": eta, "max_depth": depth, "subsample": subsample, "nthread": 1}
xgboost.train(settings, train, int(rounds), evals=[(held_out, "val")])
