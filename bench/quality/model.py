"""In these models the workers are a batch dimension, so one backward pass gives each its own gradient."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

EXAMPLES_AT_ONCE = 256


@dataclass(frozen=True)
class Examples:
    """An example is a row, whose last element is a target."""

    train: Tensor
    held_out: Tensor
    digest: str


class Model(ABC):
    """A model is only an architecture. Its parameters lie end to end in one vector, which the caller owns."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """A weight's first dimension is its outputs, as in torch.nn."""

    @abstractmethod
    def initial_std(self, name: str) -> float: ...

    @abstractmethod
    def predict(self, weights: dict[str, Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits and targets. The first dimension of every argument and result is the workers."""

    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns named views of the last dimension."""
        shapes = self.shapes()
        parts = flat.split([math.prod(shape) for shape in shapes.values()], dim=-1)
        return {name: part.unflatten(-1, shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def initial_parameters(self, generator: torch.Generator) -> Tensor:
        flat = torch.randn(self.size(), generator=generator)
        for name, weight in self.split(flat).items():
            weight.mul_(self.initial_std(name))
        return flat

    def backward(self, parameters: Tensor, batch: Tensor, gradients: Tensor) -> None:
        """Writes the gradient of each worker's mean loss into its row of `gradients`."""
        weights = {
            name: weight.expand(len(batch), *weight.shape).detach().requires_grad_()
            for name, weight in self.split(parameters).items()
        }
        total = mean_loss(*self.predict(weights, batch)) * len(batch)
        found = torch.autograd.grad(total, list(weights.values()))
        for target, gradient in zip(self.split(gradients).values(), found, strict=True):
            target.copy_(gradient)

    def score(self, parameters: Tensor, examples: Tensor) -> Tensor:
        """Returns the mean loss, in nats, and the accuracy."""
        weights = self.split(parameters.unsqueeze(0))
        sums = []
        for part in examples.split(EXAMPLES_AT_ONCE):
            logits, targets = self.predict(weights, part.unsqueeze(0))
            accuracy = (logits.argmax(-1) == targets).float().mean()
            sums.append(torch.stack([mean_loss(logits, targets), accuracy]) * len(part))
        return torch.stack(sums).sum(0) / len(examples)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x, weight.mT)


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # The built-in mean runs in a single block on a GPU.
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").mean()
