"""Carry an unmodified program across the walltime limits of a shared cluster."""
