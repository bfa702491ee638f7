"""A job's directory, which is the whole truth about it: no daemon and no database."""
