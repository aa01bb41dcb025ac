"""The ways to turn the workers' gradients, one in each row, into their mean."""

import ctypes
import math
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from codec import Codec
from model import Gpt


class Exchange(Protocol):
    def average(self, gradients: Tensor, mean: Tensor) -> None:
        """Does not wait for the GPU, so a graph can capture it."""

    def stats(self) -> dict[str, float]: ...

    def close(self) -> None: ...


class Dense:
    def average(self, gradients: Tensor, mean: Tensor) -> None:
        torch.mean(gradients, 0, out=mean)

    def stats(self) -> dict[str, float]:
        return {"real_bits": 32}

    def close(self) -> None:
        pass


class Gather:
    """Each worker encodes with a codec of its own, and one decode sums all the messages."""

    def __init__(
        self, library: ctypes.CDLL, model: Gpt, workers: int, device: torch.device, bits: float, guard: bool
    ) -> None:
        self._model = model
        tensors = model.split(torch.empty(model.size(), device=device))
        self._codecs = [Codec(library, tensors, bits, guard) for _ in range(workers)]
        self._messages = torch.zeros(workers, self._codecs[0].message_bytes, dtype=torch.uint8, device=device)

    def average(self, gradients: Tensor, mean: Tensor) -> None:
        for codec, gradient, message in zip(self._codecs, gradients, self._messages, strict=True):
            codec.encode(self._model.split(gradient).values(), message)
        self._codecs[0].decode(self._messages, self._model.split(mean).values(), 1 / len(self._codecs))

    def stats(self) -> dict[str, float]:
        """Shares are means over the workers; counts and norms cover them all."""
        stats = [codec.stats() for codec in self._codecs]
        return {
            "real_bits": 8 * self._codecs[0].message_bytes / self._model.size(),
            "density": fmean(each.density for each in stats),
            "slot_fill": fmean(each.slot_fill for each in stats),
            "deferred_tiles": sum(each.deferred_tiles for each in stats),
            "guard_clips": sum(each.guard_clips for each in stats),
            "dropped_norm": math.hypot(*(each.dropped_norm for each in stats)),
            "residual_norm": math.hypot(*(each.residual_norm for each in stats)),
            "skipped_steps": stats[0].skipped_steps,
        }

    def close(self) -> None:
        for codec in self._codecs:
            codec.close()
