"""The adapter for Hugging Face Accelerate."""

import weakref
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

import gradwire.torch
from gradwire.torch import _frameworks

__all__ = ["attach"]

_models_attached: weakref.WeakKeyDictionary[Accelerator, int] = weakref.WeakKeyDictionary()


def attach(accelerator: Accelerator, model: torch.nn.Module, **options: Any) -> gradwire.torch.Handle:
    """Collective. Compresses the gradients of a model that `accelerator.prepare` has returned.

    `options` are those of `gradwire.torch.attach`. From now on `save_state` and `load_state` are collective,
    and keep each rank's state in the checkpoint's folder `gradwire`: `gradwire_1` for a second model.
    """
    _frameworks.refuse_scaler(options)
    ddp = _frameworks.find_ddp(model, "pass what accelerator.prepare returns, and launch several processes")
    handle = gradwire.torch.attach(ddp, scaler=accelerator.scaler, **options)
    index = _models_attached.get(accelerator, 0)
    _models_attached[accelerator] = index + 1
    name = f"gradwire_{index}" if index else "gradwire"
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: handle.save(Path(folder, name)))
    accelerator.register_load_state_pre_hook(
        lambda models, folder: _frameworks.load_folder(handle, Path(folder, name))
    )
    return handle
