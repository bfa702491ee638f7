"""Many trials under a policy. Each trial is an ordinary job, and so is the controller."""
