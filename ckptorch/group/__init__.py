"""Jobs with several workers. docs/how-to/workers.md says which of three ways carries which job.

one_image    a group under an engine that images processes: one job, saved as one cut
independent  each worker is a job of its own, and recovers alone
lockstep     each rank is a job of its own, and all stop, save and go back together
"""
