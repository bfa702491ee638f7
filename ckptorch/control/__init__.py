"""Queues, pauses, resumes and cancels a job, and joins its record with the scheduler's view."""
