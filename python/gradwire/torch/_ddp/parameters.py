"""Which parameters of a DistributedDataParallel model gradwire averages, and the models that it refuses."""

import dataclasses
from collections.abc import Sequence

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from gradwire import TensorSpec
from gradwire.torch import _torch_private
from gradwire.torch._replicas import DTYPES
from gradwire.torch._state import key_of


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    tensor: torch.Tensor
    place: int  # Among all of the reducer's parameters.
    sparse: bool
    strides: tuple[int, ...]  # At attach.

    @property
    def key(self) -> str:
        return key_of(self.name, self.tensor.shape)

    @property
    def dtype(self) -> str:
        return DTYPES[self.tensor.dtype]

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.key, self.tensor.numel(), self.dtype, tuple(self.tensor.shape))


def find_ddp(model: torch.nn.Module) -> DistributedDataParallel:
    """The model, or what torch.compile wrapped, if a communication hook would see all of its gradients."""
    ddp = _torch_private.uncompiled(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"attach needs a DistributedDataParallel model or a sharded one, not a {type(ddp).__name__}"
        )
    if _torch_private.delays_all_reduce(ddp):
        raise ValueError("delay_all_reduce_named_params takes gradients past any communication hook")
    if _torch_private.uses_python_reducer(ddp):
        raise ValueError('torch._dynamo.config.optimize_ddp = "python_reducer" has no buckets to compress')
    if hook := _torch_private.comm_hook_name(ddp):
        raise ValueError(f"the model has a communication hook already, and DDP allows only one: {hook}")
    if any(map(_torch_private.has_optimizer_in_backward, ddp.parameters())):
        raise ValueError("an optimizer that runs in backward needs the model's one communication hook")
    return ddp


def parameters_of(ddp: DistributedDataParallel) -> list[Parameter]:
    """In the reducer's order. Tied weights appear once."""
    tensors, sparse = _torch_private.reducer_parameters(ddp)
    expected = _torch_private.reducer_parameter_count(ddp)
    if len(tensors) != expected:
        raise ValueError(
            f"{len(tensors)} parameters require a gradient, but {expected} did when DDP wrapped the model"
        )
    names = {tensor: _torch_private.uncompiled_name(name) for name, tensor in ddp.module.named_parameters()}
    parameters = [
        Parameter(names[each], each, place, sparse[place], each.stride())
        for place, each in enumerate(tensors)
    ]
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1:
        raise ValueError(f"the parameters must lie on one device, not on {' and '.join(devices)}")
    if all(sparse):
        raise ValueError("all gradients are sparse, so there is nothing to compress")
    for parameter in parameters:
        if not parameter.sparse and parameter.tensor.dtype not in DTYPES:
            raise ValueError(
                f"{parameter.name} is {parameter.tensor.dtype}, not float32, float16 or bfloat16"
            )
    return parameters


class Wiring:
    """DDP listens to the node that accumulates each parameter's gradient. If the parameter or that node is
    replaced, it silently stops averaging, and the replicas drift apart.
    """

    def __init__(self, module: torch.nn.Module, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        with torch.enable_grad():
            self.nodes = [get_gradient_edge(parameter.tensor).node for parameter in parameters]
        self._addresses = [parameter.tensor.data_ptr() for parameter in parameters]
        ours = {id(parameter.tensor): parameter for parameter in parameters}
        self._holders = [
            (holder, key, ours[id(holder[key])])
            for holder, key in _torch_private.holders_of_parameters(module)
            if id(holder[key]) in ours
        ]

    def check(self, module: torch.nn.Module) -> None:
        for holder, key, parameter in self._holders:
            now = holder.get(key)
            # Pruning only renames a parameter, and functional_call puts plain tensors in its place.
            is_other = now is not parameter.tensor and isinstance(now, torch.nn.Parameter)
            if is_other and not any(each is parameter.tensor for each in module.parameters()):
                _refuse(parameter, "been replaced, as by load_state_dict(assign=True),")
        for place, parameter in enumerate(self._parameters):
            tensor = parameter.tensor
            # A model that went to another device and back may have its old addresses.
            if tensor.requires_grad and (place == 0 or tensor.data_ptr() != self._addresses[place]):
                if get_gradient_edge(tensor).node is not self.nodes[place]:
                    _refuse(parameter, "had another type or device")
                self._addresses[place] = tensor.data_ptr()


def _refuse(parameter: Parameter, change: str) -> None:
    raise RuntimeError(
        f"{parameter.name} has {change} since DDP wrapped the model, so DDP no longer averages its gradient; "
        "wrap the model and attach again"
    )
