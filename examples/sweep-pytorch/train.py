"""Trains a small classifier for the given epochs. It rereads its parameters, so it suits PBT."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
features = torch.randn(36_000, 32)
labels = (torch.tanh(features @ torch.randn(32, 32) / 4) @ torch.randn(32, 10)).argmax(dim=1)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters())

for epoch in range(1, int(sys.argv[1]) + 1):
    optimizer.param_groups[0].update(json.loads(Path(os.environ["CKPTORCH_PARAMS"]).read_text()))
    for batch in torch.randperm(32_000).split(16):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features[batch]), labels[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(features[32_000:]), labels[32_000:])
    print(f"epoch={epoch} val/loss={loss:.5f}")
torch.save(model.state_dict(), "model.pt")
