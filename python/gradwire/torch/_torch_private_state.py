"""The private names of PyTorch that process groups, FSDP2 and the adapters need."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it.
    timeout: timedelta = backend.options._timeout
    return timeout


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def fsdp_groups(module: torch.nn.Module) -> list[Any]:
    """The groups of parameters that `fully_shard` made for a module: one for each mesh."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_has_hook(fsdp_group: Any) -> bool:
    return fsdp_group._all_reduce_hook is not None


def fsdp_packing_order(fsdp_group: Any) -> list[Any]:
    """The group's parameters in the order of its flat gradient. It is known from the first forward pass on.

    PyTorch 2.16 puts those with the same grad_dtype together.
    """
    members = fsdp_group.fsdp_params
    indices = getattr(fsdp_group, "_reduce_scatter_param_indices", range(len(members)))
    return [members[index] for index in indices]


def fsdp_sums_replicas(fsdp_group: Any) -> bool:
    """Whether hybrid sharding would sum over the replicas, since the user has said by what to divide.

    PyTorch 2.7 has no such field, and always averages over them.
    """
    return getattr(fsdp_group, "gradient_divide_factor", None) is not None
