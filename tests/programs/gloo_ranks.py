"""Ranks that torchrun starts. The others wait in a collective while rank 0 waits at the gate."""

import torch
import torch.distributed as dist
from gate import wait_for_step

dist.init_process_group("gloo")
total = torch.zeros(1000)
for step in range(6):
    if dist.get_rank() == 0:
        wait_for_step(step)
    total += step * dist.get_rank()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print("step", step, total.sum().item(), flush=True)
dist.destroy_process_group()
