"""These optimizers update one vector. They read nothing on the host, so a CUDA graph can hold them."""

import torch
from torch import Tensor

from gradwire.torch.optim import _local_update

BETAS = (0.9, 0.95)
EPSILON = 1e-8
WEIGHT_DECAY = 0.1
MOMENTUM = 0.9
CLIP_NORM = 1.0


def clip(gradients: Tensor) -> Tensor:
    """Limits the norm along the last dimension, in place."""
    return gradients.mul_((CLIP_NORM / (gradients.norm(dim=-1, keepdim=True) + 1e-6)).clamp(max=1))


class Optimizer:
    """`rows` has a gradient for each worker, and `rate` is a scalar that the caller keeps current."""

    def __init__(self, parameters: Tensor, rows: Tensor, rate: Tensor) -> None:
        self._parameters, self._rows, self._rate = parameters, rows, rate

    def prepare(self) -> None:
        """An optimizer may turn the gradients into something else to average."""

    def apply(self) -> None:
        """The trainer calls this once the first row holds the mean."""
        raise NotImplementedError


class AdamW(Optimizer):
    def __init__(self, parameters: Tensor, rows: Tensor, rate: Tensor) -> None:
        super().__init__(parameters, rows, rate)
        parameters.grad = rows[0]
        self._adamw = torch.optim.AdamW(
            [parameters], rate, BETAS, EPSILON, WEIGHT_DECAY, fused=True, capturable=rows.is_cuda
        )

    def apply(self) -> None:
        clip(self._rows[0])
        self._adamw.step()


class MomentumSgd(Optimizer):
    def __init__(self, parameters: Tensor, rows: Tensor, rate: Tensor) -> None:
        super().__init__(parameters, rows, rate)
        self._velocity = torch.zeros_like(parameters)

    def apply(self) -> None:
        self._velocity.mul_(MOMENTUM).add_(clip(self._rows[0]))
        self._parameters.addcmul_(self._velocity, self._rate, value=-1)


class SharedUpdates(Optimizer):
    """Applies the rule of UpdateSharingAdam for all workers at once. Each clips its own gradient."""

    def __init__(self, parameters: Tensor, rows: Tensor, rate: Tensor) -> None:
        super().__init__(parameters, rows, rate)
        self._second_moments = torch.zeros_like(rows)
        self._step = torch.zeros_like(rate)

    def prepare(self) -> None:
        self._step += 1
        self._rows.copy_(_local_update(clip(self._rows), self._second_moments, self._step, BETAS[1], EPSILON))

    def apply(self) -> None:
        self._parameters.mul_(1 - self._rate * WEIGHT_DECAY).addcmul_(self._rows[0], self._rate, value=-1)
