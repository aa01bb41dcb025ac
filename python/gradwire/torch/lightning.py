"""The adapter for PyTorch Lightning, under either of its names."""

import importlib
import importlib.util
import signal
import sys
import warnings
from typing import Any

import torch.distributed as dist

import gradwire.torch
from gradwire.torch import _frameworks, _state, _torch_private
from gradwire.torch._held_signal import HeldSignal
from gradwire.torch._roll_call import RollCall

__all__ = ["SharingCallback"]

_STATE_VERSION = 1  # It versions the callback's entry in a checkpoint.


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
        self._save_state = save_state
        self._options = options
        self._handle: gradwire.torch.Handle | None = None
        self._roll_call: RollCall | None = None
        self._requeue_signal: HeldSignal | None = None
        self._module: Any = None  # Whose residuals the handle or `_loaded` holds.
        self._has_wrapped = False  # Whether the present stage has made the handle.
        # All ranks' states from a checkpoint, until a handle can take them. Empty if it has none.
        self._loaded: list[Any] | None = None
        self._is_resuming = False  # Whether a fit has loaded them.
        self._step = 0  # The optimizer's steps at the end of the last batch.

    @property
    def handle(self) -> gradwire.torch.Handle:
        if self._handle is None:
            raise RuntimeError("there is no handle before fitting has begun in this process")
        return self._handle

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._has_wrapped, self._requeue_signal = False, None
        # Each fit wraps the model anew, also one that goes on where the last one ended.
        if pl_module is not self._module or (stage == "fit" and trainer.global_step == 0):
            self._module = self._loaded = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning calls it before it wraps the model, and its tuners also in mid-fit."""
        entry = checkpoint["callbacks"].get(self.state_key)
        if entry is not None:
            _state.require_version("the state of the SharingCallback", entry.get("version"), _STATE_VERSION)
        elif self._save_state and trainer.state.fn == "fit":
            _frameworks.warn_of_missing_state(trainer.ckpt_path)
        self._module, self._loaded = pl_module, [] if entry is None else entry["ranks"]
        self._is_resuming = trainer.state.fn == "fit"
        if self._has_wrapped:
            states, self._loaded = self._loaded, None
            if states:
                self.handle.load_state_dict(_share_of(states))
            else:
                _frameworks.clear_residuals(self.handle)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        ddp = _frameworks.find_ddp(trainer.strategy.model, 'give the Trainer strategy="ddp"')
        if getattr(trainer.strategy, "_ddp_comm_hook", None) is not None:
            raise ValueError("the strategy has a ddp_comm_hook, and DDP takes only one")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loaded, self._loaded = self._loaded, None
        goes_on = loaded is None and self._handle is not None and pl_module is self._module
        owed = _frameworks.state_to_carry(self.handle) if goes_on else None
        self._handle = None
        self._handle = gradwire.torch.attach(ddp, scaler=scaler, **self._options)
        self._module, self._has_wrapped = pl_module, True
        self._roll_call = RollCall()
        if owed is not None:
            _frameworks.carry(owed, self._handle)
        elif loaded and self._is_resuming:
            self._handle.load_state_dict(_share_of(loaded))
        elif loaded:  # They came with the weights in `validate` or `test`.
            _frameworks.carry(_share_of(loaded), self._handle)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Under Slurm, Lightning saves inside a signal's handler, wherever in a step each rank then is."""
        self._step = trainer.global_step
        number = getattr(trainer.strategy.cluster_environment, "requeue_signal", None)
        handler = signal.getsignal(number) if number is not None and self._save_state else None
        if number is not None and callable(handler) and type(handler).__name__ == "_HandlersCompose":
            self._requeue_signal = HeldSignal(number, handler)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        every, step = trainer.log_every_n_steps, trainer.global_step
        if trainer.loggers and every > 0 and step // every > self._step // every:
            metrics = self.handle.metrics()
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step - 1)  # Lightning's own metrics count from 0.
        self._step = step
        self._release_signal(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release_signal(trainer)

    def _release_signal(self, trainer: Any) -> None:
        if self._requeue_signal is not None:
            self._requeue_signal.release_together(trainer.strategy.root_device)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._requeue_signal is not None:
            self._requeue_signal.release()  # Ranks may have unequally many batches.

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._save_state and self._has_wrapped:
            trainer.strategy.barrier()  # A save may follow, and ranks can finish validating far apart.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A rank may be alone here, after an exception or a signal. The weights must still be saved."""
        if not self._save_state:
            return
        states = self._loaded or []
        if self._loaded is None and self._handle is not None and pl_module is self._module:
            try:
                states = self._gather_states(trainer)
            except RuntimeError as error:
                warnings.warn(f"gradwire: this checkpoint has no residuals: {error}", stacklevel=1)
                return
        checkpoint["callbacks"][self.state_key] = {"version": _STATE_VERSION, "ranks": states}

    def _gather_states(self, trainer: Any) -> list[Any]:
        """Rank 0 gets those of all ranks."""
        assert self._roll_call is not None
        if not (
            dist.is_initialized()
            and self._roll_call.all_are_here(trainer.global_step, in_haste=trainer.interrupted)
        ):
            raise RuntimeError("not all ranks called save_checkpoint")
        # A signal's handler may have interrupted a step.
        states = [] if _torch_private.in_backward() else _frameworks.state_to_carry(self.handle)
        steps: list[int | None] = [None] * dist.get_world_size()
        dist.all_gather_object(steps, self.handle.stats().steps if states else None)
        if None in steps or len(set(steps)) > 1:
            raise RuntimeError("save_checkpoint did not find all ranks between the same two steps")
        if dist.get_rank() != 0:
            dist.send_object_list(states, dst=0)
            return []
        # One by one, since NCCL passes each through the GPU's memory.
        for rank in range(1, dist.get_world_size()):
            received: list[Any] = [None]
            dist.recv_object_list(received, src=rank)
            states += received
        return states


def _share_of(states: list[Any]) -> list[Any]:
    return states[dist.get_rank() :: dist.get_world_size()]
