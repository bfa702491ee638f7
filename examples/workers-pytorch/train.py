"""Trains with torch.distributed for the given number of steps.

Under criu it needs no saving of its own. The lines that mention `STATE` or `asked` are for
`engine: signal`, which a group with GPUs or RDMA needs.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STATE = Path(os.environ.get("CKPTORCH_STATE_DIR", "."), "state.pt")

torch.manual_seed(0)
torch.set_num_threads(1)
truth = torch.randn(32, 10)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters())
done = 0
if STATE.exists():
    done, weights, moments = torch.load(STATE)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
for step in range(done + 1, int(sys.argv[1]) + 1):
    inputs = torch.randn(256, 32, generator=torch.Generator().manual_seed(step * size + rank))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), (inputs @ truth).argmax(dim=1))
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss:.6f}", flush=True)
    # The ranks get their signals at different steps, so they agree on one to stop at.
    dist.all_reduce(anybody_asked := torch.tensor(len(asked)))
    if anybody_asked:
        torch.save((step, model.state_dict(), optimizer.state_dict()), STATE)
        dist.destroy_process_group()
        sys.exit(75)

flat = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print("weights:", hashlib.sha256(flat.tobytes()).hexdigest())
dist.destroy_process_group()
