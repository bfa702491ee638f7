"""Which files a job wrote, saving them with a checkpoint, and rolling them back to it."""
