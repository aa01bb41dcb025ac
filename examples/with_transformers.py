"""The Trainer of Hugging Face Transformers with compressed gradients.

torchrun --nproc-per-node 2 examples/with_transformers.py
mpirun -np 2 python examples/with_transformers.py
"""

import tempfile

import torch
from transformers import Trainer, TrainingArguments

import gradwire.torch.transformers
import toy
from gradwire.torch.launch import init_process_group


class Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.network = toy.model()

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(self.network(inputs), labels)}


def main() -> None:
    device = init_process_group()
    model = Classifier()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=64,
            learning_rate=5e-3,
            use_cpu=device.type == "cpu",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"inputs": inputs, "labels": label} for inputs, label in toy.dataset(steps=20)]
        trainer = Trainer(model, arguments, train_dataset=data)
        sharing = gradwire.torch.transformers.attach(trainer, bits=1.0)  # The only change.
        trainer.train()

    stats = sharing.handle.stats()
    toy.report(model.network, device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
