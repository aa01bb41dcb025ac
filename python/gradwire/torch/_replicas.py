"""Setting up a Sharer for tensors of which every rank of a process group has a replica."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import gradwire
from gradwire.torch._process_group import GroupTransport

DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# A smaller model has so few buckets that the one at work takes most of what packing saves.
LEAST_PACKED_ELEMENTS = 1 << 24


def group_or_world(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("torch.distributed has not been started; see gradwire.torch.launch")
    return dist.group.WORLD if group is None else group


def common_device(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    """Where the tensors are. Refuses any that cannot be averaged."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, but is a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if hasattr(tensor, "device_mesh"):
            raise TypeError(f"{name} is a DTensor; only plain tensors, such as its to_local(), are averaged")
        if tensor.dtype not in DTYPES or tensor.is_sparse:
            raise TypeError(
                f"{name} is {tensor.dtype} ({tensor.layout}), not dense float32, float16 or bfloat16"
            )
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1:
        raise ValueError(f"need tensors on one device, and got them on {sorted(map(str, devices))}")
    return devices.pop()


class GroupSharer(gradwire.Sharer):
    """A Sharer that knows which of the job's groups it serves."""

    def __init__(
        self, transport: GroupTransport, tensors: Sequence[gradwire.TensorSpec], **options: Any
    ) -> None:
        super().__init__(transport, tensors, **options)
        self.first_rank = transport.first_rank


# Makes a Sharer that begins alone, and finds its replicas later. It takes the arguments of GroupSharer.
Roaming = Callable[..., GroupSharer]


def make_sharer(
    transport: GroupTransport,
    tensors: Sequence[gradwire.TensorSpec],
    roaming: Roaming | None = None,
    /,
    **options: Any,
) -> gradwire.Sharer:
    if str(options.get("exchange")).replace("_", "-") == "reduce-scatter":
        raise ValueError("replicas need the whole mean, which reduce-scatter does not give")
    return (roaming or GroupSharer)(transport, tensors, **{"threads": torch.get_num_threads(), **options})


def with_packing(tensors: Sequence[gradwire.TensorSpec], options: Mapping[str, Any]) -> dict[str, Any]:
    """A model's options, in which its size decides `pack_residuals` unless the caller has."""
    packs = options.get("pack_residuals")
    is_large = sum(tensor.elements for tensor in tensors) >= LEAST_PACKED_ELEMENTS
    return {**options, "pack_residuals": is_large if packs is None else packs}


def warn_of_route(sharer: gradwire.Sharer, options: Mapping[str, Any]) -> None:
    """If a model's Sharer with these options does not save what the user may expect."""
    if "dense" in (options.get("exchange"), options.get("bits")):
        return
    route, ranks = sharer.route(), sharer.ranks
    notices = [route.notice] if route.notice else []
    size = sum(tensor.elements * getattr(torch, tensor.dtype).itemsize for tensor in sharer.tensors)
    if ranks == 1:
        notices = [
            f"there is only one rank to average over, so nothing is sent; the exchange is {route.exchange}"
        ]
    elif route.exchange == "dense":
        notices.append("compression would not make this model's gradients smaller, so they travel as float32")
    elif route.bytes_sent >= (plain := size * 2 * (ranks - 1) // ranks):
        notices.append(f"{route.exchange} sends {route.bytes_sent} bytes a step, where PyTorch sends {plain}")
    for notice in notices:
        warnings.warn(f"gradwire: {notice}", stacklevel=4)


def health_of(sharer: gradwire.Sharer, names: Iterable[str], stream: int) -> gradwire.Health:
    """With `names` for the Sharer's tensors, whose own also hold their shapes."""
    health = sharer.health(stream=stream)
    return gradwire.Health(health.total, dict(zip(names, health.tensors.values(), strict=True)))


def budget_of(sharer: gradwire.Sharer, names: Iterable[str]) -> gradwire.Budget:
    """With `names` for the Sharer's tensors."""
    budget = sharer.budget()
    return dataclasses.replace(budget, tensors=dict(zip(names, budget.tensors.values(), strict=True)))


def keys_of(names: Iterable[str], keys: Mapping[str, str]) -> list[str]:
    """The Sharer's names for some of the caller's."""
    if isinstance(names, str):
        raise TypeError(f"set_bits needs a list of names, not the one name {names!r}")
    names = list(names)
    for name in names:
        if name not in keys:
            raise KeyError(f"gradwire compresses no tensor named {name!r}")
    return [keys[name] for name in names]


def set_bits(
    sharer: gradwire.Sharer,
    bits: float | str,
    names: Iterable[str] | None,
    keys: Mapping[str, str],
    stream: int,
) -> None:
    """Collective. A name that one rank gets wrong fails them all."""
    with sharer._failing_together():
        found = None if names is None else keys_of(names, keys)
    sharer.set_bits(bits, found, stream=stream)


def copy_from_first_rank(
    tensors: Iterable[torch.Tensor], group: dist.ProcessGroup, device: torch.device
) -> None:
    for tensor in tensors:
        if tensor.numel() > 0:
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent, dist.get_global_rank(group, 0), group)
            tensor.detach().copy_(sent)
