"""The handle of a sharded model."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradwire import Resumed, Sharer
from gradwire.torch._fsdp.hook import Hook
from gradwire.torch._fsdp.resume import resume
from gradwire.torch._handle import Handle
from gradwire.torch._outcome import Outcome
from gradwire.torch._state import file_in
from gradwire.torch._state_file import StateFile
from gradwire.torch._team import Team

# torch.distributed.checkpoint reads only keys that the loading job names, and demands all of them. So every
# job deals the same slots out to its ranks, and each rank's state lies in its first.
_SLOTS = 1024


class ShardedHandle(Handle):
    """Its figures and residuals are those of this rank's shards."""

    def __init__(
        self,
        sharer: Sharer,
        hook: Hook,
        outcome: Outcome,
        names: Sequence[str],
        team: Team,
        twins: Collection[str],
        numbers: Mapping[str, str],
    ) -> None:
        """`twins` are the keys that must stay dense. See `resume` for `numbers`."""
        super().__init__(sharer, hook, outcome, names, team)
        self._twins = sorted(twins)
        self._numbers = numbers
        self._keep_twins_dense()

    def set_bits(self, bits: float | str, names: Iterable[str] | None = None) -> None:
        super().set_bits(bits, names)
        self._keep_twins_dense()

    def state_dict(self) -> dict[str, Any]:
        """Local. This rank's state. Dicts can be merged, and torch.distributed.checkpoint keeps each.

        A tuple makes it store the tensor whole, whatever size the loading job's own state has.
        """
        rank = dist.get_rank()
        slots = dict.fromkeys(f"slot{slot}" for slot in range(rank, _SLOTS, dist.get_world_size()))
        return {**slots, f"slot{rank}": (self._state(),)}

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Resumed:
        """Collective. As with DDP. On another mesh, the mean residual is kept."""
        self._hook.finish_last_step()
        files = self._team.together(lambda: [StateFile(file_in(each)) for each in _states_in(state_dict)])
        resumed = resume(self._sharer, self._team, files, self._numbers)
        self._outcome.resumed()
        return resumed

    def save(self, directory: str | os.PathLike[str], attachment: bytes = b"") -> NoReturn:
        _refuse_folder()

    def load(self, directory: str | os.PathLike[str]) -> NoReturn:
        _refuse_folder()

    def _keep_twins_dense(self) -> None:
        if self._twins:
            self._sharer.set_bits("dense", self._twins, stream=self._settled_stream())


def _refuse_folder() -> NoReturn:
    raise TypeError("give a sharded model's handle to torch.distributed.checkpoint, or use its state_dict")


def _states_in(entry: object) -> Iterator[torch.Tensor]:
    """They lie in slots, or in a dictionary for each sharded module."""
    if isinstance(entry, torch.Tensor) and entry.dtype == torch.uint8:
        yield entry
    elif isinstance(entry, Mapping | list | tuple):
        for each in entry.values() if isinstance(entry, Mapping) else entry:
            yield from _states_in(each)
    elif entry is not None:
        raise ValueError(f"a {type(entry).__name__} is not from a state_dict of gradwire's")
