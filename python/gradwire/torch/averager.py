"""Averages named tensors in the background, for methods such as DiLoCo that need no DDP hook."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

import gradwire
from gradwire.torch import _replicas
from gradwire.torch._process_group import current_stream, transport_of
from gradwire.torch._state import key_of, restore, state_of

__all__ = ["Averager"]


class Averager:
    """Averages in rounds: `start`, then `wait`, then `commit` or `abort`. All four are collective.

    What a committed round does not deliver, a later one does. An aborted round leaves no trace.
    `tensors` gives the names, shapes and device, and `sharer_options` are those of `gradwire.Sharer`.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        *,
        bits: float | str = 1.0,
        group: dist.ProcessGroup | None = None,
        **sharer_options: Any,
    ) -> None:
        self._group = _replicas.group_or_world(group)
        self._device = _replicas.common_device(tensors)
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        specs = [
            gradwire.TensorSpec(key_of(name, t.shape), t.numel(), shape=t.shape)
            for name, t in tensors.items()
        ]
        sharer_options.setdefault("rebalance", False)  # Its reviews would make `start` wait for the peers.
        self._sharer = _replicas.make_sharer(
            transport_of(self._group, self._device), specs, bits=bits, rollback=True, **sharer_options
        )
        self._buckets: dict[tuple[str, ...], gradwire.Bucket] = {}
        self._round: dict[str, torch.Tensor] = {}
        self._is_finite: torch.Tensor | None = None  # Set by wait.

    def start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copies some or all of the tensors, and begins to average the copies. A round may start each once.

        Only the first call with a given set of names waits for the other ranks.
        """
        if self._is_finite is not None:
            raise RuntimeError("commit or abort the last round before starting another")
        if _replicas.common_device(tensors) != self._device:
            raise ValueError(f"the tensors must be on {self._device}")
        for name, tensor in tensors.items():
            if name not in self._shapes:
                raise ValueError(f"the averager has no tensor named {name!r}")
            if tensor.shape != self._shapes[name]:
                raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(self._shapes[name])}")
            if name in self._round:
                raise RuntimeError(f"{name} has been started in this round already")
        names = tuple(sorted(tensors))
        if names not in self._buckets:
            self._buckets[names] = self._sharer.bucket([key_of(name, self._shapes[name]) for name in names])
        copies = [
            tensors[name].detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name in names
        ]
        self._sharer.start(self._buckets[names], copies, stream=self._stream())
        self._round.update(zip(names, copies, strict=True))

    def wait(self) -> dict[str, torch.Tensor]:
        """The float32 means of what was started, with the same bits on all ranks. They are yours to keep."""
        if not self._round:
            raise RuntimeError("no round has been started")
        if self._is_finite is None:
            self._sharer.wait(stream=self._stream())
            # NaN spreads over all that was started together, so one element of each tensor tells.
            self._is_finite = torch.cat([mean.view(-1)[:1] for mean in self._round.values()]).isfinite().all()
        return dict(self._round)

    def commit(self) -> bool:
        """Ends the round, and says whether to use its means. All ranks get the same answer.

        It is False, and the round is undone, if any rank calls `abort` or had inf or NaN.
        It waits for the GPU.
        """
        return self._vote(True)

    def abort(self) -> None:
        """Ends the round and undoes it on all ranks, also on those that call `commit`."""
        self._vote(False)

    def set_bits(self, bits: float | str, names: Iterable[str] | None = None) -> None:
        """Collective, between rounds. As `gradwire.Sharer.set_bits`."""
        self._require_no_round()
        keys = {name: key_of(name, shape) for name, shape in self._shapes.items()}
        _replicas.set_bits(self._sharer, bits, names, keys, self._stream())

    def budget(self) -> gradwire.Budget:
        return _replicas.budget_of(self._sharer, self._shapes)

    def stats(self) -> gradwire.SharerStats:
        self._require_no_round()
        return self._sharer.stats(stream=self._stream())

    def health(self) -> gradwire.Health:
        self._require_no_round()
        return _replicas.health_of(self._sharer, self._shapes, self._stream())

    def state_dict(self) -> dict[str, torch.Tensor]:
        """This rank's residuals. They differ on every rank, and so does the key."""
        self._require_no_round()
        return state_of(self._sharer)

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Collective. For another number of ranks, merge the dictionaries of all old ranks."""
        self._require_no_round()
        restore(self._sharer, state_dict)

    def _stream(self) -> int:
        return current_stream(self._device)

    def _require_no_round(self) -> None:
        if self._round:
            raise RuntimeError("commit or abort the round first")

    def _vote(self, agrees: bool) -> bool:
        self.wait()
        assert self._is_finite is not None
        objections = (~(self._is_finite & agrees)).float()
        self._round, self._is_finite = {}, None
        dist.all_reduce(objections, group=self._group)
        self._sharer.synchronize(stream=self._stream())
        if objections.item() == 0:
            return True
        self._sharer.roll_back(stream=self._stream())
        return False
