"""A job as typed values, and the kinds of value that a job-file key can take."""
