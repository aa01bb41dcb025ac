"""The adapter for the Trainer of Hugging Face Transformers."""

import functools
import inspect
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

import gradwire.torch
from gradwire.torch import _frameworks
from gradwire.torch._folder import Folder, states_of

__all__ = ["SharingCallback", "attach"]

_FOLDER = "gradwire"
_NEW_MESH = (
    "give TrainingArguments parallelism_config=accelerate.ParallelismConfig(dp_replicate_size={nodes}, "
    "dp_shard_size={shards}), or, if from_pretrained shards the model, give its DistributedConfig "
    "dp_replicate_size={nodes} and fsdp_size={shards}"
)


def _call_before(trainer: Trainer, method: str, action: Callable[[dict[str, Any]], None]) -> None:
    """`action` gets the arguments of each call of the Trainer's method, by name."""
    original = getattr(trainer, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(inspect.signature(getattr(Trainer, method)).bind(trainer, *args, **kwargs).arguments)
        return original(*args, **kwargs)

    setattr(trainer, method, wrapper)


class _CheckpointOnSigterm(TrainerCallback):  # type: ignore[misc]
    """Stands in for the Trainer's own callback, which saves whenever a rank's timer happens to run out.

    That may be another step on each rank, or between backward and the optimizer's step, where the residuals
    are a step ahead of the weights. Here all ranks save at the end of the same step.
    """

    def __init__(self, original: Any) -> None:
        self._original = original

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self._original.jit_manager
        requests = torch.tensor(float(manager.is_checkpoint_requested), device=args.device)
        dist.all_reduce(requests)
        if requests.item() > 0:
            control.should_save, control.should_training_stop = False, True
            try:
                manager.execute_jit_checkpoint()
            except FileNotFoundError as error:
                # Its last act removes a marker file, which another rank may just have removed.
                if not str(error.filename).endswith("checkpoint-is-incomplete.txt"):
                    raise

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._original.on_train_end(args, state, control, **kwargs)


class SharingCallback(TrainerCallback):  # type: ignore[misc]
    """What `attach` adds to a Trainer."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._handle: gradwire.torch.Handle | None = None
        self._trainer = trainer
        self._options = options
        # Weak, since a wrapper that the Trainer has given up would go on reducing the model's gradients.
        self._model: Callable[[], object] = lambda: None
        self._module: Callable[[], object] = lambda: None
        self._resumed: str | None = None

        # A callback hears of no load, and of only some saves.
        _call_before(trainer, "_save_checkpoint", self._save)
        _call_before(trainer, "_load_optimizer_and_scheduler", self._note_resume)
        # The loggers' callbacks may come before this one.
        _call_before(trainer, "log", self._add_metrics)

    @property
    def handle(self) -> gradwire.torch.Handle:
        if self._handle is None:
            raise RuntimeError("there is no handle before training has begun in this process")
        return self._handle

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        resumed, self._resumed = self._resumed, None
        model = self._find_parallel()
        if model is not self._model():  # A second call of train may keep the wrapper.
            # After auto_find_batch_size has run out of memory, the same weights and optimizer go on.
            module = _frameworks.module_in(model)
            goes_on = module is self._module() and resumed is None
            owed = _frameworks.state_to_carry(self.handle) if goes_on else None
            self._handle = None
            self._handle = _frameworks.attach(
                model, _NEW_MESH, scaler=self._trainer.accelerator.scaler, **self._options
            )
            self._model, self._module = weakref.ref(model), weakref.ref(module)
            if owed is not None:
                _frameworks.carry(owed, self._handle)
        if resumed is not None:
            _frameworks.load_folder(self.handle, Path(resumed, _FOLDER))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._handle is None or not args.load_best_model_at_end:
            return
        best = [state.best_model_checkpoint]  # A node with a disk of its own may not know of it.
        dist.broadcast_object_list(best, src=0)
        if best[0] is not None:
            folder = Path(best[0], _FOLDER)
            _frameworks.load_folder(self._handle, folder, warns=not args.save_only_model)

    def _find_parallel(self) -> torch.nn.Module:
        model, advice = self._trainer.model_wrapped, "launch several processes"
        if self._trainer.args.world_size > 1 and getattr(model, "_is_accelerate_prepared", False):
            advice = (
                "the Trainer skipped DDP because evaluate() or predict() ran on this model before train(), "
                "so each rank would train alone; use eval_on_start=True, or evaluate a copy of the model"
            )
        return _frameworks.find_parallel(model, advice)

    def _save(self, arguments: dict[str, Any]) -> None:
        """Before the other files, so that they are all there when the Trainer uploads or rotates."""
        trainer = self._trainer
        if self._handle is not None and not trainer.args.save_only_model:
            run = trainer._get_output_dir(trial=arguments["trial"])
            checkpoint = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            Folder(Path(run, checkpoint, _FOLDER)).write(states_of(self._handle))

    def _add_metrics(self, arguments: dict[str, Any]) -> None:
        logs = arguments["logs"]
        if self._handle is not None and "loss" in logs:
            logs.update(self._handle.metrics())

    def _note_resume(self, arguments: dict[str, Any]) -> None:
        self._resumed = arguments["checkpoint"]


def attach(trainer: Trainer, **options: Any) -> SharingCallback:
    """Makes `trainer.train` compress its gradients. `options` are those of `gradwire.torch.attach`.

    Each checkpoint gets a folder `gradwire` with every rank's state, which `resume_from_checkpoint` restores.
    """
    _frameworks.refuse_scaler(options)
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(callback, SharingCallback) for callback in callbacks):
        raise RuntimeError("gradwire is attached to this Trainer already")
    for callback in [each for each in callbacks if getattr(each, "jit_manager", None) is not None]:
        trainer.add_callback(_CheckpointOnSigterm(trainer.pop_callback(callback)))
    sharing = SharingCallback(trainer, options)
    trainer.add_callback(sharing)
    return sharing
