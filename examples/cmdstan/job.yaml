# Compile the model first: make -C "$CMDSTAN" "$PWD/eight_schools"
name: eight-schools
command: >-
  ./eight_schools sample num_warmup=5000000 num_samples=5000000 thin=1000
  data file=eight_schools.json random seed=1234 output file=draws.csv refresh=100000
walltime: 1m
