"""One rank of distributed XGBoost: ROWS ROUNDS. It prints the time at which each round ends."""

import os
import sys
import time

import numpy as np
import xgboost


class Clock(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        print(f"round {epoch} at {time.time()}", flush=True)
        return False


rows, rounds, rank = int(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"])
random = np.random.default_rng(rank)
features = random.standard_normal((rows, 20), dtype=np.float32)
target = np.sin(features[:, 0]) + features[:, 1] * features[:, 2] + random.normal(size=rows)

with xgboost.collective.CommunicatorContext(
    dmlc_tracker_uri=os.environ["MASTER_ADDR"],
    dmlc_tracker_port=int(os.environ["MASTER_PORT"]),
    dmlc_task_id=f"{rank:05}",
):
    data = xgboost.DMatrix(features, target, nthread=1)
    xgboost.train({"max_depth": 6, "eta": 0.02, "nthread": 1}, data, rounds, callbacks=[Clock()])
