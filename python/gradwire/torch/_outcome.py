"""Tells a model's Sharer what became of its last step."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gradwire import Sharer
from gradwire.torch import _torch_private
from gradwire.torch._observer import CARRIED, Observer
from gradwire.torch._process_group import current_stream


class LossScale:
    """A GradScaler makes its scale at first use and may replace it, so the Sharer reads a copy."""

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self._scaler = scaler
        self.copy = torch.ones(1, dtype=torch.float32, device=device)

    @classmethod
    def of(cls, scaler: torch.amp.GradScaler | None, device: torch.device) -> "LossScale | None":
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
        return cls(scaler, device) if scaler is not None and scaler.is_enabled() else None

    def refresh(self) -> None:
        if (scale := _torch_private.scale_of(self._scaler)) is not None:
            self.copy.copy_(scale)


class Outcome:
    """The factors come from an Observer, unless the caller has given one for this step.

    The Sharer hears of every step, if only as NaN. It would take silence for a usual factor of 1, which is
    far off under a GradScaler that it was not given.
    """

    def __init__(self, sharer: Sharer, loss_scale: LossScale | None, *, rollback: bool) -> None:
        self._sharer = sharer
        self._device = torch.device(sharer.device)
        self._loss_scale = loss_scale.copy if loss_scale else None
        self._rolls_back = rollback or loss_scale is not None
        self._observes = self._rolls_back and not sharer._is_resting
        self._observer: Observer | None = None
        self._may_carry = False  # The step's gradients may hold the results of the last.
        self._optimized: set[int] = set()  # According to the checkpoint that was loaded.

    def watch(self, parameters: Sequence[torch.Tensor]) -> None:
        """Before a step. These are the parameters of the Sharer's tensors, which may have been replaced."""
        if not self._observes or (self._observer and self._observer.watches(parameters)):
            return
        if not any(parameter.is_meta for parameter in parameters):
            self._observer = Observer(parameters, loss_scale=self._loss_scale)
            self._observer.resumed(self._optimized)

    def delivered(self) -> None:
        # Residuals that rest have nothing to follow, once the results that drained them have been used.
        if self._observer and (self._may_carry or not self._sharer._is_resting):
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

    def carried(self) -> None:
        """The same pass takes another step, whose results are added to those of the last."""
        if self._observes:
            self._sharer.applied(CARRIED, stream=current_stream(self._device))

    def update(self, *, for_checkpoint: bool) -> None:
        """Reports what is known so far, before the residuals are read."""
        if self._observer:
            self._report(self._observer.factors_so_far(as_if_cleared=for_checkpoint))

    def close(self, joining: dist.ProcessGroup | None = None) -> None:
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
        self._may_carry = self._observer.is_waiting
        self._observer.forget()

    def resumed(self) -> None:
        if self._observes:
            usual = self._sharer.usual_factors(stream=current_stream(self._device))
            self._optimized = set(usual.nonzero()[0].tolist())
        if self._observer:
            self._observer.resumed(self._optimized)

    def _report(self, factors: torch.Tensor) -> None:
        """Offloaded parameters have their factors on the CPU."""
        self._sharer.applied(factors.to(self._device), stream=current_stream(self._device))
