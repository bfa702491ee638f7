# The same fit with no process image. Its draws are valid, but not those of job.yaml.
name: eight-schools-stan
command: >-
  ./eight_schools sample num_warmup=1000 num_samples=5000000 thin=1000
  data file=eight_schools.json random seed=1234 output file=draws-stan.csv refresh=100000
engine: stan
walltime: 1m
