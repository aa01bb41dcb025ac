"""What the adapters for Lightning, Accelerate and Transformers have in common."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.torch import Handle, _folder, _state, _torch_private


def find_ddp(model: torch.nn.Module, advice: str) -> DistributedDataParallel:
    """Looks through torch.compile's wrapper. `advice` says how to make this framework use DDP."""
    model = _torch_private.uncompiled(model)
    if isinstance(model, DistributedDataParallel):
        return model
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        raise TypeError("this adapter needs DDP, and the model uses FSDP; see gradwire.torch.fsdp for FSDP2")
    raise TypeError(
        f"gradwire would have nothing to compress, since the model is a {type(model).__name__} and not a "
        f"DistributedDataParallel: {advice}"
    )


def refuse_scaler(options: Mapping[str, Any]) -> None:
    if "scaler" in options:
        raise TypeError("do not pass a scaler: the adapter takes the framework's own")


def warn_of_missing_state(checkpoint: object, fault: str = "holds no state of gradwire's") -> None:
    warnings.warn(f"{checkpoint} {fault}, so no residuals were restored", stacklevel=2)


def clear_residuals(handle: Handle) -> None:
    """Collective. For weights that come back without residuals: the present ones belong to other weights."""
    handle.load_state_dict(
        {key: _state.with_zero_residuals(state) for key, state in handle.state_dict().items()}
    )


def load_folder(handle: Handle, group: dist.ProcessGroup, folder: Path, *, warns: bool = True) -> None:
    """Collective. A checkpoint without every rank's state is valid, and leaves nothing owed."""
    try:
        _folder.load(handle, group, folder)
    except _folder.IncompleteError as fault:
        clear_residuals(handle)
        if warns:
            warn_of_missing_state(folder.parent, str(fault))


def state_to_carry(handle: Handle) -> list[dict[str, torch.Tensor]]:
    """Local. What `carry` needs of a wrapper that is being replaced, and whose last step may have failed."""
    try:
        return [handle.state_dict()]
    except RuntimeError:
        return []


def carry(states: list[dict[str, torch.Tensor]], handle: Handle) -> None:
    """Collective. Gives the new wrapper of a model what the old one still owed."""
    try:
        handle.load_state_dict(states)
    except gradwire.Error as error:  # Other parameters may be frozen now.
        warnings.warn(f"gradwire: the residuals of the last fit are dropped: {error}", stacklevel=2)
