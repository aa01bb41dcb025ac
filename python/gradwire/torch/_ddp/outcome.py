"""Tells a DDP model's Sharer what became of its last step."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gradwire import Sharer
from gradwire.torch._ddp.parameters import Parameter
from gradwire.torch._observer import Observer
from gradwire.torch._process_group import current_stream


class Outcome:
    """The factors come from an Observer, unless the caller has given one for this step.

    The Sharer hears of every step, if only as NaN. It would take silence for a usual factor of 1, which is
    far off under a GradScaler that it was not given.
    """

    def __init__(
        self,
        sharer: Sharer,
        parameters: Sequence[Parameter],
        loss_scale: torch.Tensor | None,
        *,
        rollback: bool,
    ) -> None:
        self._sharer = sharer
        self._device = parameters[0].tensor.device
        self._rolls_back = rollback or loss_scale is not None
        self._observer: Observer | None = None
        if self._rolls_back and not sharer._is_resting:
            self._observer = Observer([parameter.tensor for parameter in parameters], loss_scale=loss_scale)

    def delivered(self) -> None:
        if self._observer and not self._sharer._is_resting:  # Residuals that rest have nothing to follow.
            self._observer.delivered()

    def before_pass(self) -> None:
        if self._observer:
            self._observer.before_pass()

    def override(self, factor: float | torch.Tensor) -> None:
        if not self._rolls_back:
            raise ValueError("applied needs the option rollback")
        if self._observer:
            self._observer.override(factor)

    def failed(self) -> None:
        if self._observer:
            self._observer.override(0.0)

    def update(self, *, for_checkpoint: bool) -> None:
        """Reports what is known so far, before the residuals are read."""
        if self._observer:
            self._report(self._observer.factors_so_far(as_if_cleared=for_checkpoint))

    def close(self, joining: dist.ProcessGroup | None) -> None:
        """Reports for the last time, before the next step. It is collective over `joining`.

        A rank that has joined runs no optimizer, so it learns the factors from the others.
        """
        if not self._observer:
            return
        factors = self._observer.factors
        if joining is not None:
            dist.all_reduce(factors.nan_to_num_(-math.inf), dist.ReduceOp.MAX, group=joining)
            factors.masked_fill_(factors == -math.inf, math.nan)
        self._report(factors)
        self._observer.forget()

    def resumed(self) -> None:
        if self._observer:
            usual = self._sharer.usual_factors(stream=current_stream(self._device))
            self._observer.resumed(set(usual.nonzero()[0].tolist()))

    def _report(self, factors: torch.Tensor) -> None:
        self._sharer.applied(factors, stream=current_stream(self._device))
