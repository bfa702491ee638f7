# Needs: pip install lightning numpy
name: lightning
command: [python3, train.py, "2000"] # epochs
engine: signal
walltime: 2m
resources: {cpus: 1, memory: 2G}
