"""Which parameters of a DistributedDataParallel model gradwire averages, and the models that it refuses."""

import dataclasses

import torch
from torch.nn.parallel import DistributedDataParallel

from gradwire import TensorSpec
from gradwire.torch._replicas import DTYPES
from gradwire.torch._state import key_of


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    tensor: torch.Tensor
    place: int  # Among all of the reducer's parameters.
    sparse: bool

    @property
    def key(self) -> str:
        return key_of(self.name, self.tensor.shape)

    @property
    def dtype(self) -> str:
        return DTYPES[self.tensor.dtype]

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.key, self.tensor.numel(), self.dtype)


def find_ddp(model: torch.nn.Module) -> DistributedDataParallel:
    """The model, or what torch.compile wrapped, if a communication hook would see all of its gradients."""
    ddp = getattr(model, "_orig_mod", model)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(f"attach needs a DistributedDataParallel model, not a {type(ddp).__name__}")
    if ddp._delay_all_reduce_params:
        raise ValueError("delay_all_reduce_named_params takes gradients past any communication hook")
    if getattr(ddp, "_use_python_reducer", False):
        raise ValueError('torch._dynamo.config.optimize_ddp = "python_reducer" has no buckets to compress')
    if hook := ddp._get_ddp_logging_data().get("comm_hook"):
        raise ValueError(f"the model has a communication hook already, and DDP allows only one: {hook}")
    if any(hasattr(tensor, "_in_backward_optimizers") for tensor in ddp.parameters()):
        raise ValueError("an optimizer that runs in backward needs the model's one communication hook")
    return ddp


def parameters_of(ddp: DistributedDataParallel) -> list[Parameter]:
    """In the reducer's order. Tied weights appear once."""
    tensors, sparse = ddp._build_params_for_reducer()
    expected = ddp._get_ddp_logging_data()["num_parameter_tensors"]
    if len(tensors) != expected:
        raise ValueError(
            f"{len(tensors)} parameters require a gradient, but {expected} did when DDP wrapped the model"
        )
    names = {
        tensor: ".".join(part for part in name.split(".") if part != "_orig_mod")
        for name, tensor in ddp.module.named_parameters()
    }
    parameters = [Parameter(names[each], each, place, sparse[place]) for place, each in enumerate(tensors)]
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
