"""Hugging Face Accelerate with compressed gradients.

torchrun --nproc-per-node 2 examples/with_accelerate.py
mpirun -np 2 python examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator

import gradwire.torch.accelerate
import toy
from gradwire.torch.launch import init_process_group


def main() -> None:
    device = init_process_group()
    accelerator = Accelerator(cpu=device.type == "cpu")
    model = toy.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = torch.utils.data.DataLoader(toy.dataset(steps=20), batch_size=64)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    handle = gradwire.torch.accelerate.attach(accelerator, model, bits=1.0)  # The only change.

    for inputs, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()

    stats = handle.stats()
    toy.report(accelerator.unwrap_model(model), device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
