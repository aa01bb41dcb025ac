"""The adapter for PyTorch Lightning, under either of its names."""

import importlib
import importlib.util
import signal
import sys
import warnings
from typing import Any

import torch.distributed as dist

import gradwire.torch
from gradwire.torch import _frameworks, _torch_private
from gradwire.torch._folder import File, IncompleteError, States, states_of
from gradwire.torch._fsdp.setup import is_sharded
from gradwire.torch._held_signal import HeldSignal
from gradwire.torch._lightning_folders import Folders
from gradwire.torch._state_file import require_version
from gradwire.torch._team import Team

__all__ = ["SharingCallback"]

_STATE_VERSION = 2  # It versions the callback's entry in a checkpoint.
_NEW_MESH = (
    'in configure_model, give fully_shard the mesh init_device_mesh("{device}", ({nodes}, {shards}), '
    'mesh_dim_names=("replicate", "shard")) in place of self.device_mesh["data_parallel"]'
)


def _callback_bases() -> tuple[type, ...]:
    """Lightning comes as two packages, and each takes only its own class of callbacks."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names:
        names = ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
    return tuple(importlib.import_module(name).Callback for name in names)


class SharingCallback(*_callback_bases()):  # type: ignore[misc]
    """Makes `Trainer.fit` compress its gradients. `options` are those of `gradwire.torch.attach`.

    Each rank writes its state, 4 bytes a parameter, into a folder beside the checkpoint. With
    `save_state=False` it does not, and a resumed run has lost what the ranks still owed.
    """

    def __init__(self, *, save_state: bool = True, **options: Any) -> None:
        _frameworks.refuse_scaler(options)
        self._save_state = save_state
        self._options = options
        self._handle: gradwire.torch.Handle | None = None
        self._folders: Folders | None = None
        self._requeue_signal: HeldSignal | None = None
        self._module: Any = None  # Whose residuals the handle or `_loaded` holds.
        self._has_wrapped = False  # Whether the present stage has made the handle.
        self._has_loaded = False  # Whether a checkpoint has been loaded that no handle has taken yet.
        self._loaded: States | None = None  # This rank's share of its states. None if it has none.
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
        is_new_fit = stage == "fit" and trainer.global_step == 0 and not is_sharded(pl_module)
        if pl_module is not self._module or is_new_fit:
            self._module, self._loaded, self._has_loaded = None, None, False
        if dist.is_initialized() and (
            self._folders is None or self._folders.strategy is not trainer.strategy
        ):
            self._folders = Folders(trainer, self.state_key)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """With DDP, Lightning calls it before it wraps the model, and its tuners also in mid-fit."""
        entry = checkpoint["callbacks"].get(self.state_key)
        if entry is not None:
            require_version("the state of the SharingCallback", entry.get("version"), _STATE_VERSION)
        try:
            self._loaded = self._states_for(entry) if dist.is_initialized() else None
        except IncompleteError as fault:
            self._loaded = None
            if self._save_state and trainer.state.fn == "fit":
                _frameworks.warn_of_missing_state(trainer.ckpt_path, str(fault))
        if pl_module is not self._module:
            self._module, self._handle = pl_module, None
        self._has_loaded, self._is_resuming = True, trainer.state.fn == "fit"
        if self._has_wrapped:
            self._take_loaded()

    def _states_for(self, entry: dict[str, Any] | None) -> States | None:
        """Collective. Lightning's tuners remove a checkpoint before a handle could read it."""
        if entry is None:
            raise IncompleteError("holds no state of gradwire's")
        if entry["version"] == 1:
            saved = [state for each in entry["ranks"] for state in each.values()]
            share = range(dist.get_rank(), len(saved), dist.get_world_size())
            return {File(0, 0, rank, len(saved)): saved[rank] for rank in share} if saved else None
        if entry["generation"] is None:
            return None
        assert self._folders is not None and self._folders.last_loaded is not None
        folder = self._folders.last_loaded
        try:
            return folder.read(self._team(), entry["generation"])
        except IncompleteError as fault:
            raise IncompleteError(f"has its residuals in {folder.path}, which {fault}") from None

    def _team(self) -> Team:
        return self.handle._team if self._has_wrapped else Team(dist.group.WORLD)

    def _take_loaded(self) -> None:
        states, self._loaded, self._has_loaded = self._loaded, None, False
        if states is None:
            _frameworks.clear_residuals(self.handle)
        elif self._is_resuming:
            self.handle.load_state_dict(_frameworks.as_state_dict(states))
        else:  # They came with the weights in `validate` or `test`.
            _frameworks.carry([_frameworks.as_state_dict(states)], self.handle)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        model = _frameworks.find_parallel(trainer.strategy.model, 'give the Trainer strategy="ddp"')
        if getattr(trainer.strategy, "_ddp_comm_hook", None) is not None:
            raise ValueError("the strategy has a ddp_comm_hook, and DDP takes only one")
        goes_on = self._handle is not None and pl_module is self._module
        if not (goes_on and is_sharded(model)):  # A sharded model keeps its hook.
            owed = _frameworks.state_to_carry(self.handle) if goes_on and not self._has_loaded else None
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._handle = None
            self._handle = _frameworks.attach(model, _NEW_MESH, scaler=scaler, **self._options)
            self._has_loaded &= self._loaded is not None
            if owed is not None:
                _frameworks.carry(owed, self._handle)
        self._module, self._has_wrapped = pl_module, True
        if self._has_loaded:
            self._take_loaded()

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

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A rank may be alone here, after an exception or a signal. The weights must still be saved."""
        if not self._save_state or self._folders is None:
            return
        states = self._loaded or {}
        if not self._has_loaded and self._handle is not None and pl_module is self._module:
            try:
                if _torch_private.in_backward():  # A signal's handler may have interrupted a step.
                    raise RuntimeError("save_checkpoint came in the middle of a step")
                states = states_of(self._handle)
            except RuntimeError as error:
                warnings.warn(f"gradwire: this checkpoint has no residuals: {error}", stacklevel=1)
                return
        self._folders.to_save = states
        generation = next((file.generation for file in states), None)
        checkpoint["callbacks"][self.state_key] = {"version": _STATE_VERSION, "generation": generation}
