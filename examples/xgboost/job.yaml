# Needs: pip install xgboost-cpu
name: xgboost
command: [python3, boost.py, "10000"] # rounds
walltime: 1m
resources: {cpus: 2, memory: 1G}
