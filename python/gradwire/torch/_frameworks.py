"""What the adapters for Lightning, Accelerate and Transformers have in common."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch
from gradwire.torch import Handle, _torch_private
from gradwire.torch._folder import Folder, IncompleteError, States
from gradwire.torch._fsdp.setup import SpansNodesError, is_sharded
from gradwire.torch._state_file import StateFile


def find_parallel(model: torch.nn.Module, advice: str) -> torch.nn.Module:
    """Looks through torch.compile's wrapper. `advice` says how to make this framework use DDP."""
    if not isinstance(model, FSDPModule):  # Accelerate compiles first, so the wrapper is FSDP's root.
        model = _torch_private.uncompiled(model)
    if isinstance(model, DistributedDataParallel) or is_sharded(model):
        return model
    raise TypeError(
        f"gradwire would have nothing to compress, since the model is a {type(model).__name__}, which is "
        f"neither a DistributedDataParallel nor sharded by FSDP2: {advice}"
    )


def module_in(model: torch.nn.Module) -> torch.nn.Module:
    """What stays when a framework wraps the model anew. FSDP2 has no wrapper."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def attach(model: torch.nn.Module, new_mesh: str, **options: Any) -> Handle:
    """Collective. `new_mesh` says how this framework gets {nodes} replicas of {shards} shards."""
    try:
        return gradwire.torch.attach(model, **options)
    except SpansNodesError as error:
        raise SpansNodesError(new_mesh, **error.fields) from None


def refuse_scaler(options: Mapping[str, Any]) -> None:
    if "scaler" in options:
        raise TypeError("do not pass a scaler: the adapter takes the framework's own")


def warn_of_missing_state(checkpoint: object, fault: str = "holds no state of gradwire's") -> None:
    warnings.warn(f"{checkpoint} {fault}, so no residuals were restored", stacklevel=2)


def clear_residuals(handle: Handle) -> None:
    """Collective. For weights that come back without residuals: the present ones belong to other weights."""
    file = StateFile(handle._state().numpy())
    for arrays in file.arrays.values():
        for array in arrays.values():
            array[:] = 0
    handle.load_state_dict({f"rank{file.header.rank}": torch.from_numpy(file.seal())})


def as_state_dict(states: States) -> dict[str, torch.Tensor]:
    return {f"rank{file.rank}": state for file, state in states.items()}


def load_folder(handle: Handle, path: Path, *, warns: bool = True) -> None:
    """Collective. A checkpoint without every rank's state is valid, and leaves nothing owed."""
    folder = Folder(path)
    if folder.is_the_librarys(handle._team) and handle.load(path):
        return
    try:
        handle.load_state_dict(as_state_dict(folder.read(handle._team)))
    except IncompleteError as fault:
        clear_residuals(handle)
        if warns:
            warn_of_missing_state(path.parent, str(fault))
    except gradwire.Error as error:
        raise gradwire.Error(f"cannot resume from '{folder.path}': {error}", error.code) from error


def state_to_carry(handle: Handle) -> list[dict[str, Any]]:
    """Local. What `carry` needs of a wrapper that is being replaced, and whose last step may have failed."""
    try:
        return [handle.state_dict()]
    except RuntimeError:
        return []


def carry(states: list[dict[str, Any]], handle: Handle) -> None:
    """Collective. Gives the new wrapper of a model what the old one still owed."""
    try:
        handle.load_state_dict(states)
    except gradwire.Error as error:  # Other parameters may be frozen now.
        warnings.warn(f"gradwire: the residuals of the last fit are dropped: {error}", stacklevel=2)
