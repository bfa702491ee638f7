"""Jobs on nodes that see none of the submit host's files.

HTCondor brings ckptorch and the inputs to the node. There an agent copies the job's directory, runs
an ordinary allocation on the copy, and mirrors it back over Chirp as it changes. So the directory
on the submit host stays the whole truth, and no command needs to know that the job is remote.
"""
