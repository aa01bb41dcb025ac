"""A Lightning script that trains until it is stopped. Resumed, it notes what it has loaded and ends."""

import os
import time
from pathlib import Path

import lightning
import torch

from gradwire.torch.lightning import SharingCallback


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        time.sleep(0.1)  # The signal all but surely comes in mid-step.
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_):
        if "SLURM_RESTART_COUNT" in os.environ:
            self.trainer.should_stop = True
        elif self.global_step == 3:
            Path(f"training{self.global_rank}").touch()

    def on_train_start(self):
        if "SLURM_RESTART_COUNT" in os.environ:
            owed = sharing.handle.residual("layer.weight").count_nonzero()
            Path(f"resumed{self.global_rank}").write_text(f"{self.global_step} {owed}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(1)
sharing = SharingCallback(bits=1.0)
trainer = lightning.Trainer(
    callbacks=[sharing],
    accelerator="cpu",
    strategy="ddp",
    devices=1,
    num_nodes=2,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(10_000, 64), num_workers=1))
