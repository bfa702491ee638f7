# Needs: pip install xgboost-cpu
name: collective
command: [python3, worker.py, "3000"] # rounds
workers:
  count: 3
  recovery: group
  leader: [python3, tracker.py]
walltime: 1m
