"""Jobs whose workers are each a job of their own.

`independent` lets each recover alone, and `lockstep` saves and recovers them together. A group that
is saved as one process image is an ordinary job instead: see `runtime/group_shell.py`.
"""
