"""The adapter for Hugging Face Accelerate."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

import gradwire.torch
from gradwire.torch import _frameworks, _torch_private
from gradwire.torch._folder import Folder, states_of

__all__ = ["attach"]

_NEW_MESH = (
    "in Accelerate's configuration, under parallelism_config, set parallelism_config_dp_replicate_size: "
    "{nodes} and parallelism_config_dp_shard_size: {shards}, or give the Accelerator "
    "parallelism_config=ParallelismConfig(dp_replicate_size={nodes}, dp_shard_size={shards})"
)


@dataclasses.dataclass
class _Attached:
    handle: gradwire.torch.Handle
    was_prepared: bool  # The caller may also have wrapped the model in DDP.


class _Models:
    """An Accelerator's attached models, whose residuals it adds to its checkpoints. It keeps none alive."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = weakref.proxy(accelerator)
        # By the module inside DDP, or the sharded one, in the order of attaching.
        self._attached: weakref.WeakKeyDictionary[torch.nn.Module, _Attached] = weakref.WeakKeyDictionary()
        # The checkpoint that load_state last read, and the modules that got their weights from it.
        self._loaded = Path()
        self._loaded_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def attach(self, model: torch.nn.Module, **options: Any) -> gradwire.torch.Handle:
        module = _frameworks.module_in(model)
        handle = _frameworks.attach(model, _NEW_MESH, **options)
        earlier = self._attached.get(module)
        self._attached[module] = _Attached(handle, module in self._prepared())
        if earlier is not None:
            _frameworks.carry(_frameworks.state_to_carry(earlier.handle), handle)
        elif module in self._loaded_modules:
            name = next(name for name, attached in self._in_use() if attached.handle is handle)
            _frameworks.load_folder(handle, self._loaded / name)
        return handle

    def metrics(self) -> dict[str, float]:
        """Those of a second model are under `gradwire_1`."""
        return {
            key.replace("gradwire", name, 1): figure
            for name, attached in self._in_use()
            for key, figure in attached.handle.metrics().items()
        }

    def _prepared(self) -> set[torch.nn.Module]:
        """The hooks are given the list too, but those of other libraries empty it."""
        return {module for model in self._accelerator._models for module in model.modules()}

    def _in_use(self) -> Iterator[tuple[str, _Attached]]:
        """With their folders. Like Accelerate, it does not count the models that free_memory has dropped."""
        prepared = self._prepared()
        in_use = [
            each for module, each in self._attached.items() if module in prepared or not each.was_prepared
        ]
        for index, attached in enumerate(in_use):
            yield f"gradwire_{index}" if index else "gradwire", attached

    def _save(self, models: object, weights: object, checkpoint: str) -> None:
        for name, attached in self._in_use():
            Folder(Path(checkpoint, name)).write(states_of(attached.handle))

    def _load(self, models: object, checkpoint: str) -> None:
        self._loaded, self._loaded_modules = Path(checkpoint).absolute(), weakref.WeakSet(self._prepared())
        for name, attached in self._in_use():
            _frameworks.load_folder(attached.handle, Path(checkpoint, name))


_models: weakref.WeakKeyDictionary[Accelerator, _Models] = weakref.WeakKeyDictionary()


def _models_of(accelerator: Accelerator) -> _Models:
    if accelerator not in _models:
        _models[accelerator] = _Models(accelerator)
    return _models[accelerator]


def _watch_logs() -> None:
    """Accelerate has no hook for logging, and only its caller knows when to log, and at which step."""
    log = Accelerator.log

    @functools.wraps(log)
    def watched(accelerator: Accelerator, values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # A hook or another thread may log in mid-step, when the figures cannot be read.
        is_safe = threading.current_thread() is threading.main_thread() and not _torch_private.in_backward()
        if is_safe and accelerator in _models and accelerator.trackers and accelerator.is_main_process:
            values = _models[accelerator].metrics() | dict(values)
        return log(accelerator, values, *args, **kwargs)

    Accelerator.log = watched


def _watch_loads() -> None:
    """An Accelerator keeps no trace of a load_state that came before attach, so its class must tell."""
    load_state = Accelerator.load_state

    @functools.wraps(load_state)
    def watched(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
        _models_of(accelerator)
        return load_state(accelerator, *args, **kwargs)

    Accelerator.load_state = watched


_watch_loads()
_watch_logs()


def attach(accelerator: Accelerator, model: torch.nn.Module, **options: Any) -> gradwire.torch.Handle:
    """Collective. Compresses the gradients of a model that `accelerator.prepare` has returned.

    `options` are those of `gradwire.torch.attach`. Each rank that calls `save_state` puts its state in the
    checkpoint's folder `gradwire`: `gradwire_1` for a second model. `load_state` becomes collective, and may
    also come before this call. `accelerator.log` adds the handle's `metrics`.
    """
    _frameworks.refuse_scaler(options)
    advice = "pass what accelerator.prepare returns, and launch several processes"
    parallel = _frameworks.find_parallel(model, advice)
    return _models_of(accelerator).attach(parallel, scaler=accelerator.scaler, **options)
