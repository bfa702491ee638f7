"""Fits boosted trees on one shard of the data, for the given number of rounds."""

import hashlib
import os
import sys

import numpy as np
import xgboost

rank = int(os.environ["RANK"])
random = np.random.default_rng(rank)
features = random.normal(size=(20_000, 20))
target = np.sin(features[:, 0]) + features[:, 1] * features[:, 2] + random.normal(size=20_000)
print("loaded", flush=True)

with xgboost.collective.CommunicatorContext(
    dmlc_tracker_uri=os.environ["MASTER_ADDR"],
    dmlc_tracker_port=int(os.environ["MASTER_PORT"]),
    dmlc_task_id=f"{rank:05}",
):
    data = xgboost.DMatrix(features, target, nthread=1)
    settings = {"max_depth": 6, "eta": 0.02, "nthread": 1}
    model = xgboost.train(
        settings, data, int(sys.argv[1]), evals=[(data, "train")], verbose_eval=10
    )
    print("model:", hashlib.sha256(model.save_raw()).hexdigest())
