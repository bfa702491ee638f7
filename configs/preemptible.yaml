# SLURM: run where another job may take the node at any moment. Sites name their preemptible
# queues differently, so set slurm.partition or slurm.qos in the job, or in a copy of this file.
scheduler: slurm
walltime: 4h
checkpoint:
  every: 10m           # bounds the loss where preemption gives no grace time
slurm:
  time_min: auto
limits:
  allocations: 10000
