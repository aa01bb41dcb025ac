"""Sharded models for the tests. A mesh has two shards, and as many replicas as the ranks allow."""

import functools

import pytest
import torch
import torch.distributed as dist
from small_model import inputs, loss_of, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

if torch.__version__ < "2.7":
    pytest.skip("this PyTorch is too old for the FSDP2 hook", allow_module_level=True)


def _all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, plain=dist.all_reduce):
    if op == dist.ReduceOp.AVG and isinstance(group, dist.ProcessGroup) and not tensor.is_cuda:
        tensor, op = tensor.div_(group.size()), dist.ReduceOp.SUM
    plain(tensor, op=op, group=group)


def _reduce_scatter(output, input, op=dist.ReduceOp.SUM, group=None, plain=dist.reduce_scatter_tensor):
    if op == dist.ReduceOp.AVG and not output.is_cuda:
        input, op = input / group.size(), dist.ReduceOp.SUM
    plain(output, input, op=op, group=group)


if torch.__version__ < "2.8":  # Its hybrid sharding needs AVG and events, which gloo and the CPU lack.
    dist.all_reduce, dist.reduce_scatter_tensor = _all_reduce, _reduce_scatter
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()


@functools.cache
def mesh_of(rank, shape=None, names=("replicate", "shard")):
    shape = shape or (rank.size // 2, 2)
    return init_device_mesh(torch.device(rank.device).type, shape, mesh_dim_names=names)


def sharded(rank, seed=0, mesh=None, **options):
    """Its shards are unequal, and a bias is frozen."""
    model = network(seed).to(rank.device)
    model[0].bias.requires_grad_(False)
    for module in (model[2], model):
        fully_shard(module, mesh=mesh_of(rank) if mesh is None else mesh, **options)
    return model


def shards_of(tensors):
    return torch.cat(
        [each.detach().to_local().float().cpu().flatten() for each in tensors if each is not None]
    )


def train(rank, model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step)).backward()
        optimizer.step()


def mean_residuals(model, handle):
    """Collective. Each whole parameter's residual, averaged over the replicas by PyTorch."""
    from torch.distributed.tensor import DTensor

    means = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            local, mesh = handle.residual(name).to(parameter.device), parameter.device_mesh
            layout = {"shape": parameter.shape, "stride": parameter.stride()}
            whole = DTensor.from_local(local, mesh, parameter.placements, **layout).full_tensor().clone()
            dist.all_reduce(whole)
            means[name] = whole.cpu() / dist.get_world_size()
    return means
