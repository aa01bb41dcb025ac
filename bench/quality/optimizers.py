"""These optimizers update one vector. They read nothing on the host, so a CUDA graph can hold them."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gradwire.torch.optim import _local_update

from .model import Model

BETA1 = 0.9
EPSILON = 1e-8
SGD_MOMENTUM = 0.9
MUON_MOMENTUM = 0.95
MUON_RMS = 0.2  # An update of this size lets Muon take AdamW's rate (Liu et al., 2025).
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5


@dataclass(frozen=True)
class Settings:
    """The learning rate rises for the share `warm_up` of the steps, and falls for the share `decay`."""

    optimizer: str = "adamw"
    beta2: float = 0.95
    weight_decay: float = 0.1
    clip_norm: float | None = 1.0
    warm_up: float = 1 / 30
    decay: float = 0.4

    def schedule(self, steps: int) -> Tensor:
        """Returns each step's share of the peak learning rate."""
        step = torch.arange(steps, dtype=torch.float32)
        rise = (step + 1) / max(self.warm_up * steps, 1)
        fall = (steps - step) / (self.decay * steps)
        return torch.minimum(rise, fall).clamp(max=1)


def norms(vectors: Tensor) -> Tensor:
    """On the CPU, Tensor.norm loses digits on millions of elements, and a sum does not."""
    return vectors.square().sum(-1, keepdim=True).sqrt()


def clip_factors(gradients: Tensor, limit: float) -> Tensor:
    """Returns the factors that limit the norm along the last dimension."""
    return (limit / (norms(gradients) + 1e-6)).clamp(max=1)


class Optimizer:
    """`rows` has a gradient for each worker, and `rate` is a scalar that the caller keeps current.

    `factor` holds the factor by which the last mean was clipped. It is None if the mean is never clipped.
    """

    def __init__(
        self, settings: Settings, model: Model, parameters: Tensor, rows: Tensor, rate: Tensor
    ) -> None:
        self._settings, self._model = settings, model
        self._parameters, self._rows, self._rate = parameters, rows, rate
        self.factor = None if settings.clip_norm is None else torch.ones(1, device=rows.device)
        self._allocate()

    def _allocate(self) -> None:
        raise NotImplementedError

    def _update(self) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        """An optimizer may turn the gradients into something else to average."""

    def apply(self) -> None:
        """The trainer calls this once the first row holds the mean."""
        if self.factor is not None and self._settings.clip_norm:
            self._rows[0].mul_(self.factor.copy_(clip_factors(self._rows[0], self._settings.clip_norm)))
        self._update()


class AdamW(Optimizer):
    def _allocate(self) -> None:
        self._adopt([self._parameters], [self._rows[0]])

    def _adopt(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        first, second = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
        steps = [torch.zeros_like(self._rate) for _ in parameters]
        self._state: tuple[list[Tensor], ...] = (parameters, gradients, first, second, [], steps)

    def _update(self) -> None:
        # The class torch.optim.AdamW calls this too, but takes seconds to import PyTorch's compiler.
        adamw(
            *self._state,
            fused=True,
            capturable=self._rows.is_cuda,
            amsgrad=False,
            beta1=BETA1,
            beta2=self._settings.beta2,
            lr=self._rate,
            weight_decay=self._settings.weight_decay,
            eps=EPSILON,
            maximize=False,
        )


def orthogonalize(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(AdamW):
    """Muon with Nesterov momentum updates the matrices of a GPT's layers, and AdamW its two tables."""

    def _allocate(self) -> None:
        weights, gradients = self._model.split(self._parameters), self._model.split(self._rows[0])
        tables = ("embedding", "positions")
        self._adopt([weights.pop(name) for name in tables], [gradients[name] for name in tables])
        by_shape = defaultdict(list)
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
        self._groups = [
            (
                [weights[name] for name in names],
                [gradients[name] for name in names],
                self._rows.new_zeros(len(names), *shape),
            )
            for shape, names in by_shape.items()
        ]

    def _update(self) -> None:
        super()._update()
        kept = 1 - self._rate * self._settings.weight_decay
        for weights, gradients, velocity in self._groups:
            stacked = torch.stack(gradients)
            velocity.mul_(MUON_MOMENTUM).add_(stacked)
            updates = orthogonalize(stacked.add_(velocity, alpha=MUON_MOMENTUM)).float()
            size = MUON_RMS * math.sqrt(max(velocity.shape[1:]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(kept).addcmul_(update, self._rate, value=-size)


class MomentumSgd(Optimizer):
    """This optimizer has no weight decay."""

    def _allocate(self) -> None:
        self._velocity = torch.zeros_like(self._parameters)

    def _update(self) -> None:
        self._velocity.mul_(SGD_MOMENTUM).add_(self._rows[0])
        self._parameters.addcmul_(self._velocity, self._rate, value=-1)


class SharedUpdates(Optimizer):
    """Applies the rule of UpdateSharingAdam for all workers at once. Each clips its own gradient."""

    def _allocate(self) -> None:
        self.factor = None
        self._second_moments = torch.zeros_like(self._rows)
        self._step = torch.zeros_like(self._rate)

    def prepare(self) -> None:
        self._step += 1
        if self._settings.clip_norm:
            self._rows.mul_(clip_factors(self._rows, self._settings.clip_norm))
        self._rows.copy_(
            _local_update(self._rows, self._second_moments, self._step, self._settings.beta2, EPSILON)
        )

    def _update(self) -> None:
        self._parameters.mul_(1 - self._rate * self._settings.weight_decay)
        self._parameters.addcmul_(self._rows[0], self._rate, value=-1)


OPTIMIZERS = {"adamw": AdamW, "muon": Muon, "sgd": MomentumSgd}
