# Needs: pip install torch numpy
name: pytorch
command: [python3, train.py, "400"] # epochs
walltime: 1m
resources: {cpus: 3, memory: 2G}
