"""FSDP2 inside each node, and a compressed average across nodes. On one host, its halves pose as two nodes.

torchrun --nproc-per-node 4 examples/fsdp2.py
mpirun -np 4 python examples/fsdp2.py
"""

import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradwire.torch
import toy
from gradwire.torch.launch import init_process_group


def main() -> None:
    device = init_process_group()
    ranks = torch.distributed.get_world_size()
    per_node = min(int(os.environ["LOCAL_WORLD_SIZE"]), ranks // 2)
    mesh = init_device_mesh(device.type, (ranks // per_node, per_node), mesh_dim_names=("replicate", "shard"))

    model = toy.model().to(device)
    fully_shard(model[2], mesh=mesh)
    fully_shard(model, mesh=mesh)
    handle = gradwire.torch.attach(model, bits=1.0)  # The only change.

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for inputs, labels in toy.batches(20, device):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    stats = handle.stats()
    toy.report(model, device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
