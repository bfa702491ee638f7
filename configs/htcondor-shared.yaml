# HTCondor, where the execute nodes see the same file system as the submit host.
scheduler: htcondor
htcondor:
  transfer: false
