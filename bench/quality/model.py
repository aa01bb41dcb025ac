"""In these models the workers are a batch dimension, so one backward pass gives each its own gradient."""

import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Shapes = dict[str, tuple[int, ...]]
Weights = dict[str, Tensor]

INITIAL_STD = 0.02  # Transformers draws new weights with this spread.


class Model(ABC):
    """A model's trained parameters lie end to end in one vector, which the caller owns.

    Examples do not affect each other, so a batch's mean gradient is the same for any number of workers.
    """

    capturable = True  # A CUDA graph can hold the backward pass.

    @abstractmethod
    def shapes(self) -> Shapes:
        """A weight's first dimension is its outputs, as in torch.nn."""

    @abstractmethod
    def loss(self, weights: Weights, batch: Tensor) -> Tensor:
        """Returns the mean over all examples. The first dimension of the arguments is the workers."""

    def measure(self, weights: Weights, batch: Tensor) -> dict[str, Tensor]:
        """Returns the figures by which a run is judged. One of them is the loss."""
        return {"loss": self.loss(weights, batch)}

    def initialize(self, name: str, weight: Tensor) -> None:
        """Turns standard normal values into a tensor's first values, in place."""
        weight.mul_(0 if name.endswith(".bias") else 1 / math.sqrt(weight[0].numel()))

    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def split(self, flat: Tensor) -> Weights:
        """Returns named views of the last dimension."""
        shapes = self.shapes()
        parts = flat.split([math.prod(shape) for shape in shapes.values()], dim=-1)
        return {name: part.unflatten(-1, shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def initial_parameters(
        self, generator: torch.Generator, pretrained: Weights, device: torch.device
    ) -> Tensor:
        """Copies the pretrained tensors, and draws the others on the CPU, so that all devices start alike."""
        flat = torch.empty(self.size(), device=device)
        for name, weight in self.split(flat).items():
            if name in pretrained:
                weight.copy_(pretrained[name])
            else:
                self.initialize(name, weight.copy_(torch.randn(weight.shape, generator=generator)))
        return flat

    def backward(self, parameters: Tensor, batch: Tensor, gradients: Tensor, passes: int = 1) -> None:
        """Writes each worker's gradient into its row. `parameters` is one vector, or a row for each.

        More passes take less memory, since each has a part of every worker's examples.
        """
        by_worker = self.split(parameters.expand(len(batch), -1))
        weights = {name: weight.detach().requires_grad_() for name, weight in by_worker.items()}
        for index, part in enumerate(batch.chunk(passes, dim=1)):
            loss = self.loss(weights, part) * (len(batch) * part.numel() / batch.numel())
            found = torch.autograd.grad(loss, list(weights.values()))
            store = Tensor.add_ if index else Tensor.copy_
            for target, gradient in zip(self.split(gradients).values(), found, strict=True):
                store(target, gradient)

    def score(self, parameters: Tensor, examples: Tensor, at_once: int) -> dict[str, float]:
        weights = self.split(parameters.unsqueeze(0))
        parts = [(len(part), self.measure(weights, part.unsqueeze(0))) for part in examples.split(at_once)]
        sums = {key: sum(count * figures[key] for count, figures in parts) for key in parts[0][1]}
        return {key: float(total) / len(examples) for key, total in sums.items()}


class Classifier(Model):
    """A classifier's loss is the cross-entropy, in nats. A language model classifies every position."""

    @abstractmethod
    def predict(self, weights: Weights, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits and targets, with the workers as their first dimension."""

    def loss(self, weights: Weights, batch: Tensor) -> Tensor:
        return cross_entropy(*self.predict(weights, batch))

    def measure(self, weights: Weights, batch: Tensor) -> dict[str, Tensor]:
        logits, targets = self.predict(weights, batch)
        accuracy = (logits.argmax(-1) == targets).float().mean()
        return {"loss": cross_entropy(logits, targets), "accuracy": accuracy}


@dataclass(frozen=True)
class Examples:
    """An example is a row, with its inputs before its targets. The digest tells one data set from another."""

    train: Tensor
    held_out: Tensor
    digest: str


def digest_of(*parts: Tensor) -> str:
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()[:16]


def mixed_precision(batch: Tensor) -> torch.autocast:
    """Computes in bfloat16 on a GPU, and in float32 on the CPU."""
    return torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda, cache_enabled=False)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.gather(1, indices.unsqueeze(2).expand(-1, -1, table.shape[2]))


def convolve(x: Tensor, kernels: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    """Each worker is one group of the channels of `x`."""
    flat_bias = bias.flatten().contiguous()
    padding = kernels.shape[-1] // 2
    return functional.conv2d(
        x, kernels.flatten(0, 1).contiguous(), flat_bias, stride, padding, groups=len(kernels)
    )


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attends causally. All tensors have the dimensions sequences, positions, heads and features.

    Neighbouring heads of the query may share one of the key and the value.
    """
    by_head = [part.transpose(1, 2) for part in (query, key, value)]
    grouped = key.shape[2] < query.shape[2]
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=grouped)
    return mixed.transpose(1, 2)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    # The built-in mean runs in a single block on a GPU.
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").mean()
