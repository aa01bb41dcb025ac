"""The adapter for the Trainer of Hugging Face Transformers."""

import functools
import inspect
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

import gradwire.torch
from gradwire.torch import _frameworks

__all__ = ["SharingCallback", "attach"]

_FOLDER = "gradwire"


class SharingCallback(TrainerCallback):  # type: ignore[misc]
    """What `attach` adds to a Trainer."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._handle: gradwire.torch.Handle | None = None
        self._trainer = trainer
        self._options = options
        self._ddp = None
        self._train_arguments: dict[str, Any] = {}

        # A callback is told neither which checkpoint a run resumes from, nor its trial.
        train = trainer.train

        @functools.wraps(train)
        def train_and_remember(*args: Any, **kwargs: Any) -> Any:
            self._train_arguments = inspect.signature(train).bind(*args, **kwargs).arguments
            return train(*args, **kwargs)

        trainer.train = train_and_remember

    @property
    def handle(self) -> gradwire.torch.Handle:
        if self._handle is None:
            raise RuntimeError("there is no handle before training has begun in this process")
        return self._handle

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        ddp = _frameworks.find_ddp(self._trainer.model_wrapped, "launch several processes")
        if self._handle is None or ddp is not self._ddp:  # A second call of train may keep the wrapper.
            self._handle = gradwire.torch.attach(
                ddp, scaler=self._trainer.accelerator.scaler, **self._options
            )
            self._ddp = ddp
        resumed = self._train_arguments.get("resume_from_checkpoint")
        if resumed is True:
            resumed = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if resumed:
            _frameworks.load_folder(self._handle, Path(resumed, _FOLDER))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._handle is not None and not args.save_only_model:
            run = self._trainer._get_output_dir(trial=self._train_arguments.get("trial"))
            self._handle.save(Path(run, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", _FOLDER))


def attach(trainer: Trainer, **options: Any) -> SharingCallback:
    """Makes `trainer.train` compress its gradients. `options` are those of `gradwire.torch.attach`.

    Each checkpoint gets a folder `gradwire` with every rank's state, which `resume_from_checkpoint` restores.
    """
    _frameworks.refuse_scaler(options)
    if any(isinstance(callback, SharingCallback) for callback in trainer.callback_handler.callbacks):
        raise RuntimeError("gradwire is attached to this Trainer already")
    callback = SharingCallback(trainer, options)
    trainer.add_callback(callback)
    return callback
