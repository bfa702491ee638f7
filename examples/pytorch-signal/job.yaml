# Needs: pip install torch numpy
name: pytorch-signal
command: [python3, train.py, "100000"] # steps
engine: signal
walltime: 2m
resources: {cpus: 3, memory: 2G}
