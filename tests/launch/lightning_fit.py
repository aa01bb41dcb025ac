"""An ordinary Lightning script. It idles after the third step. Resumed, it notes its step and ends."""

import os
import time
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_):
        if "SLURM_RESTART_COUNT" in os.environ:
            self.trainer.should_stop = True
        elif self.global_step == 3:
            Path(f"waiting{self.global_rank}").touch()
            while not self.trainer.received_sigterm:
                time.sleep(0.1)

    def on_train_start(self):
        if "SLURM_RESTART_COUNT" in os.environ:
            Path(f"resumed{self.global_rank}").write_text(str(self.global_step))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(1)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=1,
    num_nodes=2,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(100, 4), num_workers=1))
