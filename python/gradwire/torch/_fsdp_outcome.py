"""Tells the Sharers of an FSDP model's units what became of their last steps."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor

from gradwire import Sharer
from gradwire.torch import _torch_private
from gradwire.torch._observer import CARRIED, Observer
from gradwire.torch._process_group import current_stream


class Outcome:
    """One Observer watches all units, since clipping and skipping concern the whole model."""

    def __init__(
        self,
        sharers: Mapping[str, Sharer],
        parameters: Callable[[], Sequence[torch.Tensor]],
        device: torch.device,
    ) -> None:
        """`parameters` gives the sharded parameters of all Sharers in turn, which FSDP may replace."""
        self._sharers = sharers
        self._parameters = parameters
        self._device = device
        ends = list(itertools.accumulate((len(each.tensors) for each in sharers.values()), initial=0))
        self._rows = dict(zip(sharers, map(slice, ends, ends[1:]), strict=True))
        self._reported = torch.full((ends[-1],), math.nan, dtype=torch.float32, device=device)
        self._optimized: set[int] = set()  # According to the checkpoint that was loaded.
        self._observer = Observer(parameters(), local=local_part)
        self._stepped: set[str] = set()  # The units of the latest pass.
        self._pass_end: weakref.ref[Callable[[], None]] | None = None  # It is queued while a pass runs.

    def before_step(self, name: str) -> None:
        """For the unit's hook, which runs before FSDP adds the result to `.grad`."""
        if not _torch_private.in_backward():  # Nothing runs between this result and its use.
            self._stepped.discard(name)
            self._reported[self._rows[name]] = math.nan
            return
        self._notice_failed_pass()
        if self._pass_end is None:
            self._begin_pass()
        elif name in self._stepped:
            self._sharers[name].applied(CARRIED, stream=current_stream(self._device))
        self._stepped.add(name)

    def override(self, factor: float | torch.Tensor) -> None:
        self._notice_failed_pass()
        self._observer.override(factor)

    def update_for_checkpoint(self) -> None:
        self._notice_failed_pass()
        self._report(self._observer.factors_so_far(as_if_cleared=True))

    def resumed(self) -> None:
        self._optimized = {
            self._rows[name].start + index
            for name, sharer in self._sharers.items()
            for index in sharer.usual_factors(stream=current_stream(self._device)).nonzero()[0].tolist()
        }
        self._observer.resumed(self._optimized)

    def _notice_failed_pass(self) -> None:
        """A pass that raises drops its queue, and its gradients are of no use."""
        if self._pass_end is not None and self._pass_end() is None:
            self._pass_end = None
            self._observer.override(0.0)

    def _begin_pass(self) -> None:
        self._observer.before_pass()
        self._reported.copy_(self._report(self._observer.factors))
        self._observer.forget()
        self._stepped = set()
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        end = functools.partial(self._end_pass, stream)
        self._pass_end = weakref.ref(end)
        _torch_private.after_backward(end)

    def _end_pass(self, hook_stream: torch.cuda.Stream | None) -> None:
        self._pass_end = None
        if hook_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(hook_stream)
        if not self._observer.watches(parameters := self._parameters()):
            self._observer = Observer(parameters, local=local_part)
            self._observer.resumed(self._optimized)
        self._observer.delivered()

    def _report(self, factors: torch.Tensor) -> torch.Tensor:
        factors = factors.to(self._device, copy=True)
        for name, rows in self._rows.items():
            if name not in self._stepped:  # Its last step is older, and settled unless it was carried.
                earlier = self._reported[rows]
                factors[rows] = factors[rows].where(earlier < 0, earlier)
            self._sharers[name].applied(factors[rows], stream=current_stream(self._device))
        return factors


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
