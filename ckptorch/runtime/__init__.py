"""Runs, saves and restores a job on this node. Knows nothing of schedulers or retries."""
