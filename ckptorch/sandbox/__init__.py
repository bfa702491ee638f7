"""Namespaces: the container that a job runs in, and the isolation of trial runs."""
