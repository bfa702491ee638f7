"""Trains a small classifier on synthetic data for the given number of epochs."""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main(epochs):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    features = torch.randn(8192, 32)
    labels = (features @ torch.randn(32, 10)).argmax(dim=1)
    loader = DataLoader(TensorDataset(features, labels), batch_size=64, shuffle=True, num_workers=2)

    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(1, epochs + 1):
        total = 0.0
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.6f}", flush=True)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print("weights:", hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main(int(sys.argv[1]))
