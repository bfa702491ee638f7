"""A plain training loop that saves itself on a signal, and goes on at the very next step."""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STATE = Path(os.environ.get("CKPTORCH_STATE_DIR", "."), "state.pt")
SAMPLES, BATCH = 8192, 64
STEPS_PER_EPOCH = SAMPLES // BATCH


def batches(first_step, steps):
    """The order depends on the epoch alone, so any step can be the first."""
    order = None
    for step in range(first_step, steps):
        epoch, position = divmod(step, STEPS_PER_EPOCH)
        if order is None or position == 0:
            order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        yield order[position * BATCH : (position + 1) * BATCH].tolist()


def outlive_eviction(_worker):
    """A scheduler's TERM reaches the workers too, and their death would abort the save."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def main(steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    features = torch.randn(SAMPLES, 32)
    data = TensorDataset(features, (features @ torch.randn(32, 10)).argmax(dim=1))
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    step = 0
    if STATE.exists():
        state = torch.load(STATE)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["random"])
        step = state["step"]

    # After loading, so that ckptorch can tell a state that does not load. USR1 is its request
    # to save, and TERM is a scheduler's. The handler only takes note: a step is never cut short.
    received = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: received.append(number))

    loader = DataLoader(
        data,
        batch_sampler=batches(step, steps),
        num_workers=2,
        worker_init_fn=outlive_eviction,
        generator=torch.Generator(),  # Or each start would draw from dropout's random stream.
    )
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        scheduler.step()
        step += 1
        if step % STEPS_PER_EPOCH == 0:
            print(f"step {step}: loss {loss.item():.6f}", flush=True)
        if received:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "random": torch.get_rng_state(), "step": step}, STATE)
            return 75

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print("weights:", hashlib.sha256(weights.tobytes()).hexdigest())
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
