"""DistributedDataParallel with compressed gradients.

torchrun --nproc-per-node 2 examples/ddp.py
mpirun -np 2 python examples/ddp.py
"""

import torch

import gradwire.torch
import toy
from gradwire.torch.launch import init_process_group


def main() -> None:
    device = init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(toy.model().to(device))
    handle = gradwire.torch.attach(model, bits=1.0)  # The only change.

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for inputs, labels in toy.batches(20, device):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    stats = handle.stats()
    toy.report(model.module, device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
