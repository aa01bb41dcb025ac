"""What the adapters for Lightning, Accelerate and Transformers have in common."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from gradwire.torch import Handle


def find_ddp(model: torch.nn.Module, advice: str) -> DistributedDataParallel:
    """Looks through torch.compile's wrapper. `advice` says how to make this framework use DDP."""
    model = getattr(model, "_orig_mod", model)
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


def warn_of_missing_state(checkpoint: str) -> None:
    warnings.warn(f"{checkpoint} holds no state of gradwire's, so no residuals were restored", stacklevel=2)


def load_folder(handle: Handle, folder: Path) -> None:
    """A checkpoint of a run without gradwire is valid, and only gets a warning."""
    if handle.load(folder) is None:
        warn_of_missing_state(str(folder.parent))
