"""A rank of distributed XGBoost. It stops after ROUNDS, or once the file `enough` has text."""

import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import xgboost


class Progress(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        print(f"round {epoch + 1}", flush=True)
        return xgboost.collective.broadcast(bool(Path("enough").read_text()), 0)


rank = int(os.environ["RANK"])
random = np.random.default_rng(rank)
features = random.normal(size=(5000, 8))
target = features[:, 0] * features[:, 1] + random.normal(size=5000)

with xgboost.collective.CommunicatorContext(
    dmlc_tracker_uri=os.environ["MASTER_ADDR"],
    dmlc_tracker_port=int(os.environ["MASTER_PORT"]),
    dmlc_task_id=f"{rank:05}",
    dmlc_retry=8,  # The tracker may be slow to start.
):
    data = xgboost.DMatrix(features, target, nthread=1)
    settings = {"max_depth": 4, "eta": 0.02, "nthread": 1}
    model = xgboost.train(settings, data, int(sys.argv[1]), callbacks=[Progress()])
    print("model:", hashlib.sha256(model.save_raw()).hexdigest())
