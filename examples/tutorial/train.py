"""Fits a small neural network to a sine wave. It has no code to save or resume its progress."""

import json
import math
import random
import time

EPOCHS = 120
RATE = 0.01

random.seed(0)
points = [random.uniform(-3, 3) for _ in range(200)]
units = [{name: random.gauss(0, 0.5) for name in ("weight", "bias", "out")} for _ in range(8)]


def train_on(x):
    """Take one step of gradient descent, and return the squared error before it."""
    hidden = [math.tanh(unit["weight"] * x + unit["bias"]) for unit in units]
    error = sum(unit["out"] * h for unit, h in zip(units, hidden, strict=True)) - math.sin(x)
    for unit, h in zip(units, hidden, strict=True):
        slope = error * unit["out"] * (1 - h * h)
        unit["out"] -= RATE * error * h
        unit["weight"] -= RATE * slope * x
        unit["bias"] -= RATE * slope
    return error * error


with open("losses.csv", "w", buffering=1) as losses:
    for epoch in range(1, EPOCHS + 1):
        random.shuffle(points)
        loss = sum(map(train_on, points)) / len(points)
        print(f"epoch {epoch}: loss {loss:.6f}", flush=True)
        print(epoch, loss, sep=",", file=losses)
        time.sleep(1)  # so that the training takes about two minutes on any machine

with open("model.json", "w") as model:
    json.dump(units, model)
