# Needs: pip install xgboost-cpu
name: boost
job:
  command: python3 boost.py 810 {eta} {depth} {subsample}
space:
  eta: {loguniform: [0.003, 0.3]}
  depth: {int: [2, 8]}
  subsample: {uniform: [0.5, 1]}
metric: {name: val-rmse, goal: min}
policy: {name: asha, min_steps: 90, max_steps: 810, eta: 3}
trials: 9
parallel: 2
