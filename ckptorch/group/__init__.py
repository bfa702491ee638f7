"""Jobs whose workers, or whose nodes, are each a job of their own.

`independent` lets each recover alone. `lockstep` saves and recovers together ranks that save
themselves, and `collective` does so for process images on several nodes. A group on one node is one
image, and so an ordinary job: see `runtime/group_shell.py`.
"""
