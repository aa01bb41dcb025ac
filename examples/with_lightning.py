"""PyTorch Lightning with compressed gradients.

torchrun --nproc-per-node 2 examples/with_lightning.py
mpirun -np 2 python examples/with_lightning.py
"""

import os

import lightning
import torch

import toy
from gradwire.torch.launch import init_process_group
from gradwire.torch.lightning import SharingCallback


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.network = toy.model()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = batch
        return torch.nn.functional.cross_entropy(self.network(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    device = init_process_group()
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    sharing = SharingCallback(bits=1.0)
    trainer = lightning.Trainer(
        callbacks=[sharing],  # The only change.
        strategy="ddp",
        accelerator=device.type,
        devices=per_node,
        num_nodes=torch.distributed.get_world_size() // per_node,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = Classifier()
    trainer.fit(model, torch.utils.data.DataLoader(toy.dataset(steps=20), batch_size=64))

    stats = sharing.handle.stats()
    toy.report(model.network, device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
