"""Trains a network of 17 million weights with Adam, beside 256 MiB of data. See arrays.py."""

import os

import torch
from torch import nn

torch.set_num_threads(1)
data = torch.randn(32768, 2048)
model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.ReLU())))
optimizer = torch.optim.Adam(model.parameters())
while True:
    optimizer.zero_grad()
    batch = data[torch.randint(len(data), (16,))]
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    if os.path.exists("turn"):
        os.unlink("turn")
