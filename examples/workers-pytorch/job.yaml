# Needs: pip install torch numpy
# For two nodes: --set workers.nodes=2
name: distributed
command: [python3, train.py, "20000"] # steps
workers: {count: 2, recovery: group}
walltime: 1m
