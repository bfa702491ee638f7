"""XGBoost's tracker, through which the workers find each other."""

import os

from xgboost.tracker import RabitTracker

address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
tracker = RabitTracker(int(os.environ["WORLD_SIZE"]), address, port, sortby="task")
tracker.start()
tracker.wait_for()
