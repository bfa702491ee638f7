"""Namespaces: the container that a job runs in, and the sandbox for rehearsals and checks."""
