# SLURM: start in any gap that the backfill scheduler finds. The job asks for `walltime`, but
# accepts the shortest allocation that is worth a restore and a checkpoint.
scheduler: slurm
walltime: 4h
slurm:
  time_min: auto
limits:
  allocations: 10000   # gaps are short, so a long job needs many
