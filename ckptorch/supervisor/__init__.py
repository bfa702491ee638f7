"""One allocation: start or restore the job, watch it, save it in time, and say what comes next."""
