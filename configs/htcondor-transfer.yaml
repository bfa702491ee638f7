# HTCondor with no shared file system. Name the job's files in htcondor.inputs and
# htcondor.outputs.
scheduler: htcondor
htcondor:
  transfer: true
