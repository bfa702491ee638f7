# A program that needs about 15 seconds, on a "cluster" that grants 5 at a time.
name: demo
command: [python3, primes.py, "24"]
scheduler: local
walltime: 5s
