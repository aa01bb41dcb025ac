"""The names that PyTorch does not promise to keep.

A new version of PyTorch is checked against this file, and against _fsdp/internals.py.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_COMPILED = "_orig_mod"


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """What torch.compile wrapped, or else the model itself."""
    return getattr(model, _COMPILED, model)


def uncompiled_name(name: str) -> str:
    """A parameter's name without the parts that torch.compile's wrappers add."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def plain_name(name: str) -> str:
    """The same without those of activation checkpoints, which a sharded model's state_dict leaves out too."""
    return uncompiled_name(name).replace("_checkpoint_wrapped_module.", "")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or else the tensor itself. to_local is far slower."""
    return getattr(tensor, "_local_tensor", tensor)


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The scale on its device, or None before its first use. get_scale would wait for the GPU."""
    return scaler._scale


def in_backward() -> bool:
    return int(torch._C._current_graph_task_id()) != -1


def in_gradient_accumulation() -> bool:
    """Whether autograd is running the node that adds to a parameter's gradient, or one of its hooks."""
    return isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)


def after_backward(callback: Callable[[], None]) -> None:
    """Queues a call for the end of the running backward pass. A pass that raises drops its queue."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_optimizer_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def delays_all_reduce(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._delay_all_reduce_params)


def uses_python_reducer(ddp: DistributedDataParallel) -> bool:
    return getattr(ddp, "_use_python_reducer", False)


def comm_hook_name(ddp: DistributedDataParallel) -> str | None:
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")
    return name


def reducer_parameters(ddp: DistributedDataParallel) -> tuple[list[torch.Tensor], list[bool]]:
    """The parameters that a reducer made now would take, and for each whether its gradient is sparse."""
    tensors, sparse = ddp._build_params_for_reducer()
    return tensors, sparse


def reducer_parameter_count(ddp: DistributedDataParallel) -> int:
    """How many parameters the reducer took when it was made."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def users_of_parameters(ddp: DistributedDataParallel) -> torch.Tensor:
    """On the device, how many ranks used each parameter in the last pass that the reducer finished."""
    users: torch.Tensor = ddp.reducer._get_local_used_map()
    return users


def may_have_joined_ranks(ddp: DistributedDataParallel) -> bool:
    """Whether the model has been given to Join. DDP goes on with Join's collectives from then on."""
    return bool(ddp._join_config.enable)


def divides_by_active_ranks(ddp: DistributedDataParallel) -> bool:
    """Whether join was given divide_by_initial_world_size=False."""
    return may_have_joined_ranks(ddp) and not ddp._divide_by_initial_world_size


def holders_of_parameters(model: torch.nn.Module) -> list[tuple[Mapping[str, torch.Tensor | None], str]]:
    """For each parameter, the dictionary of its module and its key there. They show it if it is replaced."""
    return [(module._parameters, name) for module in model.modules() for name in module._parameters]


def version_of(tensor: torch.Tensor) -> int:
    """A count that grows when PyTorch writes to the tensor or to a view of it."""
    return int(tensor._version)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it.
    timeout: timedelta = backend.options._timeout
    return timeout


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)
