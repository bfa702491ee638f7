"""Fits boosted trees on one shard of the data, for the given number of rounds."""

import hashlib
import os
import sys

import numpy as np
import xgboost


class Progress(xgboost.callback.TrainingCallback):
    """XGBoost's own log would go to the tracker."""

    def after_iteration(self, model, epoch, evals_log):
        if epoch % 10 == 0:
            print(f"[{epoch}]", flush=True)
        return False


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
    rounds = int(sys.argv[1])
    model = xgboost.train(settings, data, rounds, callbacks=[Progress()])
    print("model:", hashlib.sha256(model.save_raw()).hexdigest())
