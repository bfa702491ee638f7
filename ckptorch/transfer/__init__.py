"""Runs jobs on nodes that see none of the submit host's files.

The scheduler brings ckptorch and the inputs to the node. There an agent copies the job's directory,
runs an ordinary allocation on the copy, and mirrors it back as it changes. So the directory on the
submit host is always the job's record, and no command needs to know that the job is remote.
"""
