"""Tells listeners of every step of every torch.optim optimizer, once its gradients are final."""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Listener = Callable[[torch.optim.Optimizer], None]

_listeners: dict[int, "weakref.WeakMethod[Listener]"] = {}
_keys = itertools.count()
_hooks: list[RemovableHandle] = []  # PyTorch has the one global hook only while there are listeners.


def listen(method: Listener) -> None:
    """Calls the bound method for as long as its object lives, and does not keep that alive."""
    key = next(_keys)
    _listeners[key] = weakref.WeakMethod(method, functools.partial(_forget, key))
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before_step)))


def optimized_tensors() -> set[int]:
    """The ids of the tensors in all optimizers that exist, stepped or not. It is slow."""
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    return {id(tensor) for group in groups for tensor in group["params"]}


def _forget(key: int, _: object) -> None:
    del _listeners[key]
    if not _listeners and _hooks:
        _hooks.pop().remove()


def _before_step(
    optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A step that has a closure makes its gradients in there. The first argument is the optimizer."""
    if callable(keywords.get("closure")):
        return arguments, {**keywords, "closure": _followed(keywords["closure"], optimizer)}
    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], _followed(arguments[1], optimizer), *arguments[2:]), keywords
    _tell(optimizer)
    return None


def _followed(closure: Callable[..., Any], optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    tell = torch.compiler.disable(_tell)

    @functools.wraps(closure)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        tell(optimizer)
        return loss

    return followed


def _tell(optimizer: torch.optim.Optimizer) -> None:
    for reference in _listeners.copy().values():
        if listener := reference():
            listener(optimizer)
