"""Lightning under the engine `signal`. `SaveOnSignal` is all that a script of your own needs."""

import hashlib
import os
import signal
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STATE = Path(os.environ.get("CKPTORCH_STATE_DIR", "."), "last.ckpt")


class SaveOnSignal(lightning.Callback):
    """Saves at the end of the epoch, because Lightning cannot resume a DataLoader within one."""

    def __init__(self):
        self.received = False

    def on_train_start(self, trainer, module):
        # TERM too: Lightning's own handler would exit with status 0, unsaved.
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "received", True))

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop |= self.received

    def on_train_end(self, trainer, module):
        if self.received and trainer.current_epoch < trainer.max_epochs:
            trainer.save_checkpoint(STATE)
            sys.exit(75)

    def state_dict(self):
        return {"random": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["random"])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.cross_entropy(self.net(inputs), targets)

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch + 1}: step {self.global_step}", flush=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)]


def main(epochs):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    features = torch.randn(2048, 32)
    data = TensorDataset(features, (features @ torch.randn(32, 10)).argmax(dim=1))
    model = Classifier()
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        callbacks=[SaveOnSignal()],
        plugins=[LightningEnvironment()],  # Or under SLURM, Lightning requeues the job itself.
        barebones=True,
    )
    loader = DataLoader(data, batch_size=64, shuffle=True)
    trainer.fit(model, loader, ckpt_path=STATE if STATE.exists() else None)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print("weights:", hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main(int(sys.argv[1]))
