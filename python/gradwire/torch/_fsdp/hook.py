"""Turns FSDP's reductions across replicas, one for each unit, into steps of one Sharer."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from gradwire import Sharer, TensorSpec
from gradwire.torch import _torch_private
from gradwire.torch._fsdp import internals
from gradwire.torch._outcome import LossScale, Outcome
from gradwire.torch._process_group import current_stream

_BUCKETS_A_UNIT = 4  # A unit needs other buckets whenever other parameters of it go unused.


class Shard(NamedTuple):
    """This rank's part of a trained parameter."""

    name: str
    member: internals.Member
    spec: TensorSpec


class Hook:
    """FSDP uses a result as soon as its stream gets there, so each bucket is collected at once. The step
    lasts for the whole pass, and so it is undone and timed as one.
    """

    def __init__(
        self,
        sharer: Sharer,
        replicas: dist.ProcessGroup | None,
        shards: Mapping[int, Shard],
        *,
        twins: Collection[str],
        frozen: Mapping[int, str],
        units: int,
        loss_scale: LossScale | None,
        outcome: Outcome,
    ) -> None:
        """`shards` and `frozen` go by a member's identity. The keys in `twins` get buckets of their own."""
        self._sharer = sharer
        self._replicas = replicas
        self._device = torch.device(sharer.device)
        self._shards = shards
        self._members = list(dict.fromkeys(shard.member for shard in shards.values()))  # One for each tensor.
        self._twins = twins
        self._frozen = frozen
        self._loss_scale = loss_scale
        self._outcome = outcome
        self._bucket_of = functools.lru_cache(_BUCKETS_A_UNIT * units)(sharer.bucket)
        self._thread = threading.get_ident()
        self._in_pass = False  # From a pass's first reduction to its end. An error leaves it set.
        self._started: set[str] = set()
        self._streams: set[torch.cuda.Stream] = set()  # Those on which FSDP delivers this pass's results.
        # A step ends on this stream. By then the caller's has waited inside FSDP, unseen by "auto".
        self._ending = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._watch()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model that gradwire is attached to cannot be copied: copy its state_dict instead")

    def reduce(self, flat: torch.Tensor, sums: bool) -> None:
        """An internals.Reduce. All of its work is on the current stream, or joined to it."""
        packing = internals.packing_in_progress()
        if flat.is_cuda:  # FSDP allocated it on another stream, and may free it as soon as this returns.
            stream = torch.cuda.current_stream(self._device)
            flat.record_stream(stream)
            self._streams.add(stream)
        if not self._in_pass:
            self._begin_pass()
        values = self._in_sharers_type(flat, packing)
        # The residuals then have the unit of `.grad`, on any mesh.
        if (weight := (self._sharer.ranks if sums else 1) / packing.divisor) != 1:
            values.mul_(weight)
        gradients: dict[str, torch.Tensor] = {}
        parts = values.split([elements for _, elements in packing.rooms])
        for (identity, _), part in zip(packing.rooms, parts, strict=True):
            if (shard := self._shards.get(identity)) is None:
                self._average_unfrozen(self._frozen[identity], part)
            elif shard.spec.name in gradients:  # FSDP adds both results of a tied weight to its `.grad`.
                gradients[shard.spec.name] += part[: shard.spec.elements]
                part.zero_()
            else:
                gradients[shard.spec.name] = part[: shard.spec.elements]
        self._average(gradients)
        if packing.divisor != 1:
            values.mul_(packing.divisor)
        if values is not flat:
            flat.copy_(values)

    def last_gradients(self) -> None:
        self._hold_ending()

    def end_pass(self) -> None:
        if self._in_pass:
            self._end_step()
            self._in_pass = False
            self._outcome.delivered()

    def abandon_pass(self) -> None:
        """Ends and undoes the step of a pass that raised."""
        if self._in_pass:
            self._in_pass = False
            self._end_step()
            self._outcome.failed()

    def finish_last_step(self) -> None:
        """Between steps."""
        if threading.get_ident() == self._thread and not _torch_private.in_backward():
            self.abandon_pass()

    def _watch(self) -> None:
        with contextlib.suppress(ReferenceError):  # The handle may end a failed pass of a model that is gone.
            self._outcome.watch([member.sharded for member in self._members])

    def _begin_pass(self) -> None:
        """FSDP has not added to any `.grad` yet."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot hold gradwire's hook, which follows what becomes of each result; "
                "in torchtitan, set training.disable_cuda_graphs"
            )
        self._in_pass = True
        self._outcome.before_pass()
        self._outcome.close()
        if self._loss_scale:
            self._loss_scale.refresh()

    def _in_sharers_type(self, flat: torch.Tensor, packing: internals.Packing) -> torch.Tensor:
        shard = next((self._shards[each] for each, _ in packing.rooms if each in self._shards), None)
        dtype = flat.dtype if shard is None else getattr(torch, shard.spec.dtype)
        if shard is not None and torch.promote_types(flat.dtype, dtype) != dtype:
            raise RuntimeError(
                f"FSDP reduces {shard.name} in {flat.dtype}, but at attach it had {dtype}; "
                "set the model's types before attach"
            )
        return flat.to(dtype)

    def _average(self, gradients: Mapping[str, torch.Tensor]) -> None:
        stream = current_stream(self._device)
        if not self._started.isdisjoint(gradients):  # A unit has run twice, or two have a tied weight.
            self._sharer.wait(stream=stream)
            self._started = set()
            self._outcome.carried()
        is_first = not self._started
        self._started.update(gradients)
        for are_twins in (False, True):
            if keys := tuple(key for key in gradients if (key in self._twins) == are_twins):
                self._sharer.start(self._bucket_of(keys), [gradients[key] for key in keys], stream=stream)
        if is_first:
            self._hold_ending()
        self._sharer.collect(stream=stream)

    def _hold_ending(self) -> None:
        if self._ending is not None:
            self._ending.wait_stream(torch.cuda.current_stream(self._device))

    def _average_unfrozen(self, name: str, part: torch.Tensor) -> None:
        if self._sharer.ranks > 1:
            if self._replicas is None or self._replicas.size() == 1:  # Only the Sharer reaches the others.
                raise RuntimeError(f"{name} was frozen at attach, so its gradient cannot be averaged")
            warnings.warn(
                f"gradwire: {name} was frozen at attach, so its gradient travels dense", stacklevel=1
            )
            dist.all_reduce(part.div_(self._sharer.ranks), group=self._replicas)

    def _end_step(self) -> None:
        streams, self._streams, self._started = self._streams, set(), set()
        self._sharer.wait(stream=0 if self._ending is None else self._ending.cuda_stream)
        for stream in [] if self._ending is None else [*streams, self._ending]:
            torch.cuda.current_stream(self._device).wait_stream(stream)
        self._watch()  # It may free an observer's tensors, which FSDP's stream has read in this pass.
