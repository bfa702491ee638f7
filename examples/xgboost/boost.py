"""Fits boosted trees to synthetic data for the given number of rounds."""

import hashlib
import sys

import numpy as np
import xgboost

random = np.random.default_rng(0)
features = random.normal(size=(50_000, 20))
target = np.sin(features[:, 0]) + features[:, 1] * features[:, 2] + random.normal(size=50_000)
data = xgboost.DMatrix(features, target)

settings = {"max_depth": 6, "eta": 0.02, "subsample": 0.8, "nthread": 2, "seed": 0}
model = xgboost.train(settings, data, int(sys.argv[1]), evals=[(data, "train")], verbose_eval=50)
print("model:", hashlib.sha256(model.save_raw()).hexdigest())
