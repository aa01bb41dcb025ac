"""The adapter for PyTorch Lightning, under either of its names."""

import importlib
import importlib.util
import sys
import warnings
from typing import Any

import torch.distributed as dist

import gradwire.torch
from gradwire.torch import _frameworks, _state

__all__ = ["SharingCallback"]

_STATE_VERSION = 1  # Of the callback's entry in a checkpoint.


def _callback_bases() -> tuple[type, ...]:
    """Lightning comes as two packages, and each takes only its own class of callbacks."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names:
        names = ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
    return tuple(importlib.import_module(name).Callback for name in names)


class SharingCallback(*_callback_bases()):  # type: ignore[misc]
    """Makes `Trainer.fit` compress its gradients. `options` are those of `gradwire.torch.attach`.

    Lightning writes one file, so every checkpoint sends each rank's state, 4 bytes a parameter, to rank 0.
    With `save_state=False` it does not, and a resumed run has lost what the ranks still owed.
    """

    def __init__(self, *, save_state: bool = True, **options: Any) -> None:
        _frameworks.refuse_scaler(options)
        self._handle: gradwire.torch.Handle | None = None
        self._module: Any = None
        self._save_state = save_state
        self._options = options
        self._loaded: dict[str, Any] | None = None

    @property
    def handle(self) -> gradwire.torch.Handle:
        if self._handle is None:
            raise RuntimeError("there is no handle before fitting has begun in this process")
        return self._handle

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # Lightning has not wrapped the model yet.

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        ddp = _frameworks.find_ddp(trainer.strategy.model, 'give the Trainer strategy="ddp"')
        if getattr(trainer.strategy, "_ddp_comm_hook", None) is not None:
            raise ValueError("the strategy has a ddp_comm_hook, and DDP takes only one")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Each fit wraps the model anew, also one that goes on where the last one ended.
        goes_on = trainer.global_step > 0 and trainer.ckpt_path is None and ddp.module is self._module
        owed = self.handle.state_dict() if goes_on else None
        self._handle = gradwire.torch.attach(ddp, scaler=scaler, **self._options)
        self._module = ddp.module
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            _state.require_version("the state of the SharingCallback", loaded.get("version"), _STATE_VERSION)
            self._handle.load_state_dict(loaded["ranks"][dist.get_rank() :: dist.get_world_size()])
        elif owed is not None:
            try:
                self._handle.load_state_dict(owed)
            except gradwire.Error as error:  # Other parameters may be frozen now.
                warnings.warn(f"gradwire: the residuals of the last fit are dropped: {error}", stacklevel=1)
        elif trainer.ckpt_path is not None and self._save_state:
            _frameworks.warn_of_missing_state(str(trainer.ckpt_path))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._handle is None or not self._save_state:
            return
        states = [self._handle.state_dict()]
        if dist.get_rank() != 0:
            dist.send_object_list(states, dst=0)
            return
        # One by one, since NCCL passes each through the GPU's memory.
        for rank in range(1, dist.get_world_size()):
            received: list[Any] = [None]
            dist.recv_object_list(received, src=rank)
            states += received
        checkpoint["callbacks"][self.state_key] = {"version": _STATE_VERSION, "ranks": states}
