"""A GPT in which workers are a batch dimension, so that one backward pass gives each its own gradient.

It has learned positions, a tied embedding, RMS norms without gains (on queries and keys too) and no biases.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from corpus import VOCABULARY

INITIAL_STD = 0.02


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x, weight.mT)


def normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


@dataclass(frozen=True)
class Gpt:
    """The architecture. Its parameters lie end to end in one vector, which the caller owns."""

    layers: int = 4
    width: int = 384
    heads: int = 6
    context: int = 256

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Matrices are (outputs, inputs), as in torch.nn.Linear."""
        width = self.width
        shapes = {"embedding": (VOCABULARY, width), "positions": (self.context, width)}
        for layer in range(self.layers):
            shapes[f"{layer}.attention.in"] = (3 * width, width)
            shapes[f"{layer}.attention.out"] = (width, width)
            shapes[f"{layer}.mlp.in"] = (4 * width, width)
            shapes[f"{layer}.mlp.out"] = (width, 4 * width)
        return shapes

    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Named views of the last dimension."""
        shapes = self.shapes()
        parts = flat.split([math.prod(shape) for shape in shapes.values()], dim=-1)
        return {name: part.unflatten(-1, shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def initial_parameters(self, generator: torch.Generator) -> Tensor:
        flat = torch.randn(self.size(), generator=generator) * INITIAL_STD
        for name, weight in self.split(flat).items():
            if name.endswith(".out"):
                weight.div_(math.sqrt(2 * self.layers))
        return flat

    def attend(self, qkv: Tensor) -> Tensor:
        query, key, value = qkv.view(-1, self.context, 3, self.heads, self.width // self.heads).unbind(2)
        by_head = [part.transpose(1, 2) for part in (normalize(query), normalize(key), value)]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        return mixed.transpose(1, 2).reshape(len(qkv), -1, self.width)

    def losses(self, weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        """Each worker's mean loss, in bfloat16 on a GPU.

        Weights are (workers, outputs, inputs), and tokens are (workers, sequences, context + 1).
        """
        workers, sequences, _ = tokens.shape
        inputs, targets = tokens[..., :-1].flatten(1), tokens[..., 1:].flatten()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda, cache_enabled=False):
            x = weights["embedding"].gather(1, inputs.unsqueeze(2).expand(-1, -1, self.width))
            x = (x.unflatten(1, (sequences, self.context)) + weights["positions"].unsqueeze(1)).flatten(1, 2)
            for layer in range(self.layers):
                mixed = self.attend(linear(normalize(x), weights[f"{layer}.attention.in"]))
                x = x + linear(mixed, weights[f"{layer}.attention.out"])
                hidden = functional.gelu(linear(normalize(x), weights[f"{layer}.mlp.in"]))
                x = x + linear(hidden, weights[f"{layer}.mlp.out"])
            logits = linear(normalize(x), weights["embedding"])
        per_token = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        return per_token.view(workers, -1).mean(1)

    def backward(self, parameters: Tensor, tokens: Tensor, gradients: Tensor) -> Tensor:
        """Writes each worker's gradient into its row of `gradients`, and returns the mean loss."""
        weights = {
            name: weight.expand(len(tokens), -1, -1).detach().requires_grad_()
            for name, weight in self.split(parameters).items()
        }
        losses = self.losses(weights, tokens)
        found = torch.autograd.grad(losses.sum(), list(weights.values()))
        for target, gradient in zip(self.split(gradients).values(), found, strict=True):
            target.copy_(gradient)
        return losses.detach().mean()
