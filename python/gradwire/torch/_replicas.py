"""What the averager, the optimizer and the FSDP adapter have in common."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import gradwire
from gradwire.torch.process_group import current_stream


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
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16) or tensor.is_sparse:
            raise TypeError(
                f"{name} is {tensor.dtype} ({tensor.layout}), not dense float32, float16 or bfloat16"
            )
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1:
        raise ValueError(f"need tensors on one device, and got them on {sorted(map(str, devices))}")
    return devices.pop()


def make_sharer(
    transport: gradwire.Transport, tensors: Sequence[gradwire.TensorSpec], **options: Any
) -> gradwire.Sharer:
    if str(options.get("exchange")).replace("_", "-") == "reduce-scatter":
        raise ValueError("replicas need the whole mean, which reduce-scatter does not give")
    return gradwire.Sharer(transport, tensors, **{"threads": torch.get_num_threads(), **options})


def copy_from_first_rank(
    tensors: Iterable[torch.Tensor], group: dist.ProcessGroup, device: torch.device
) -> None:
    for tensor in tensors:
        if tensor.numel() > 0:
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent, dist.get_global_rank(group, 0), group)
            tensor.detach().copy_(sent)


def state_of(sharer: gradwire.Sharer, rank: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The key names the rank, so that the states of several ranks can be merged."""
    state = bytearray(sharer.state(stream=current_stream(device)))
    return {f"rank{rank}": torch.frombuffer(state, dtype=torch.uint8)}


def restore(sharer: gradwire.Sharer, state_dict: object, device: torch.device) -> gradwire.Resumed:
    """Collective. Takes what state_of gave, or a list of such."""
    try:
        states = _states_in(state_dict)
    except ValueError as refusal:
        refuse_to_restore(sharer, refusal, device)
    return sharer.restore(states, stream=current_stream(device))


def refuse_to_restore(sharer: gradwire.Sharer, refusal: ValueError, device: torch.device) -> NoReturn:
    """The peers are in restore by now. An empty state fails it for them too."""
    with contextlib.suppress(gradwire.Error):
        sharer.restore([b""], stream=current_stream(device))
    raise refusal


def _states_in(state_dict: object) -> list[bytes]:
    states = []
    for each in state_dict if isinstance(state_dict, list | tuple) else [state_dict]:
        if not isinstance(each, Mapping):
            raise ValueError(f"expected a state_dict or a list of them, not a {type(each).__name__}")
        for key, state in each.items():
            is_state = isinstance(state, torch.Tensor) and state.dtype == torch.uint8
            if not (is_state and re.fullmatch(r"rank\d+", str(key))):
                raise ValueError(f"the entry {key!r} is not from a state_dict of gradwire's")
            states.append(state.cpu().numpy().tobytes())
    return states
