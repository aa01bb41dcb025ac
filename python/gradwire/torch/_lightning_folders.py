"""Keeps a folder with each rank's state beside every checkpoint that Lightning's strategy handles."""

import collections
import functools
import os
import secrets
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from gradwire.torch import _torch_private
from gradwire.torch._folder import Folder, States

PATIENCE = timedelta(seconds=20)  # A scheduler may allow only 30 for a last save.


def folder_of(checkpoint: str | os.PathLike[str]) -> Folder:
    """A link such as last.ckpt has the folder of its target."""
    path = os.fspath(checkpoint).rstrip("/")
    return Folder(f"{Path(path).resolve() if Path(path).is_symlink() else path}.gradwire")


class Folders:
    """A callback hears of no path, so this wraps the strategy's methods. No rank waits for all others.

    Rank 0 names the checkpoint, and its name may hold a metric that differs among the ranks. So it puts each
    name into the job's store.
    """

    def __init__(self, trainer: Any, key: str) -> None:
        """Collective over the whole job. `key` is that of the callback's entry in a checkpoint."""
        prefix = [f"gradwire-{secrets.token_hex(8)}/"]
        dist.broadcast_object_list(prefix, src=0)
        self._prefix, self._trainer, self._key = prefix[0], trainer, key
        self._saves: collections.Counter[int] = collections.Counter()  # At each of the trainer's steps.
        self._named: dict[str, str] = {}  # Rank 0's path for each of this rank's.
        self.to_save: States = {}  # They go with the next checkpoint that has the entry.
        self.last_loaded: Folder | None = None
        self.strategy = strategy = trainer.strategy
        strategy.save_checkpoint = functools.partial(self._save, strategy.save_checkpoint)
        strategy.load_checkpoint = functools.partial(self._load, strategy.load_checkpoint)
        strategy.remove_checkpoint = functools.partial(self._remove, strategy.remove_checkpoint)

    def _save(
        self, save: Callable[..., None], checkpoint: Mapping[str, Any], filepath: Any, **options: Any
    ) -> None:
        states, self.to_save = self.to_save, {}
        if not dist.is_initialized():
            save(checkpoint, filepath, **options)
            return
        step = self._trainer.global_step
        self._saves[step] += 1
        store = dist.PrefixStore(self._prefix, _torch_private.group_store(dist.group.WORLD))
        key = f"{step}/{self._saves[step]}"
        if dist.get_rank() == 0:
            store.set(key, os.fspath(filepath))
        save(checkpoint, filepath, **options)
        if not states or self._key not in checkpoint.get("callbacks", ()):
            return
        try:
            store.wait([key], PATIENCE if self._trainer.interrupted else store.timeout)
        except RuntimeError:
            warnings.warn("gradwire: rank 0 saved no checkpoint, so this rank saves no state", stacklevel=1)
            return
        path = self._named[os.fspath(filepath)] = store.get(key).decode()
        folder_of(path).write(states)

    def _load(self, load: Callable[..., Any], checkpoint_path: Any, *arguments: Any, **options: Any) -> Any:
        self.last_loaded = folder_of(checkpoint_path)
        return load(checkpoint_path, *arguments, **options)

    def _remove(self, remove: Callable[..., None], filepath: Any) -> None:
        path = self._named.pop(os.fspath(filepath), filepath)
        if self._trainer.local_rank == 0 and not Path(path).is_symlink():
            folder_of(path).remove()
        remove(filepath)
