# Needs: pip install torch numpy
name: population
job:
  command: [python3, train.py, "18"] # epochs
space:
  lr: {loguniform: [1e-3, 0.3]}
  weight_decay: {loguniform: [1e-6, 1e-2]}
metric: {name: val/loss, goal: min, step: epoch}
policy: {name: pbt, interval: 6, max_steps: 18}
trials: 4
parallel: 2
