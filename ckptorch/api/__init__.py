"""What people do with jobs. The public part is what `ckptorch` itself exports."""
