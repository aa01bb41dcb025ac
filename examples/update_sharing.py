"""For slow links: the ranks share Adam updates at an eighth of a bit, with no DistributedDataParallel.

torchrun --nproc-per-node 2 examples/update_sharing.py
mpirun -np 2 python examples/update_sharing.py
"""

import torch

import toy
from gradwire.torch import UpdateSharingAdam
from gradwire.torch.launch import init_process_group


def main() -> None:
    device = init_process_group()
    model = toy.model().to(device)
    optimizer = UpdateSharingAdam(model.parameters(), lr=1e-2, bits=0.125)
    for inputs, labels in toy.batches(20, device):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    stats = optimizer.stats()
    toy.report(model, device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
