# Needs: pip install xgboost-cpu
# For three nodes and a spare one: --set workers.nodes=3 --set workers.spare=1
name: collective
command: [python3, worker.py, "3000"] # rounds
workers:
  count: 3
  recovery: group
  leader: [python3, tracker.py]
walltime: 1m
