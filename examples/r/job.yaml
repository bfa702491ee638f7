# Needs only base R.
name: bootstrap
command: [Rscript, bootstrap.R, "200000"] # resamples
walltime: 1m
