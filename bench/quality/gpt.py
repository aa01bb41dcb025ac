"""The GPT has learned positions, a tied embedding, no biases, and RMS norms without gains."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .model import INITIAL_STD, Classifier, Shapes, Weights, attend, linear, look_up, mixed_precision


def normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


@dataclass(frozen=True)
class Gpt(Classifier):
    """An example is `context` + 1 tokens."""

    vocabulary: int = 4096
    layers: int = 4
    width: int = 384
    heads: int = 6
    context: int = 256

    def mlp_shapes(self) -> Shapes:
        return {"in": (4 * self.width, self.width), "out": (self.width, 4 * self.width)}

    def shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {"embedding": (self.vocabulary, width), "positions": (self.context, width)}
        for layer in range(self.layers):
            shapes[f"{layer}.attention.in"] = (3 * width, width)
            shapes[f"{layer}.attention.out"] = (width, width)
            shapes |= {f"{layer}.mlp.{name}": shape for name, shape in self.mlp_shapes().items()}
        return shapes

    def initialize(self, name: str, weight: Tensor) -> None:
        weight.mul_(INITIAL_STD / math.sqrt(2 * self.layers) if name.endswith(".out") else INITIAL_STD)

    def attention(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        joined = linear(x, weights[f"{name}.in"])
        query, key, value = joined.view(-1, self.context, 3, self.heads, self.width // self.heads).unbind(2)
        mixed = attend(normalize(query), normalize(key), value)
        return linear(mixed.reshape(x.shape), weights[f"{name}.out"])

    def mlp(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        return linear(functional.gelu(linear(x, weights[f"{name}.in"])), weights[f"{name}.out"])

    def predict(self, weights: Weights, batch: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = batch[..., :-1].flatten(1), batch[..., 1:].flatten(1)
        with mixed_precision(batch):
            x = look_up(weights["embedding"], inputs)
            x = (x.unflatten(1, (-1, self.context)) + weights["positions"].unsqueeze(1)).flatten(1, 2)
            for layer in range(self.layers):
                x = x + self.attention(normalize(x), weights, f"{layer}.attention")
                x = x + self.mlp(normalize(x), weights, f"{layer}.mlp")
            return linear(normalize(x), weights["embedding"]), targets


@dataclass(frozen=True)
class MixtureOfExperts(Gpt):
    """Each token takes its two best experts. No loss balances them, so some get little gradient, or none.

    A layer's experts are stacked in one tensor, as in Transformers. Every expert computes every token and a
    gate of zero discards the result, which keeps the shapes fixed for a CUDA graph.
    """

    experts: int = 8

    def mlp_shapes(self) -> Shapes:
        stacked = (self.experts, self.width, self.width)
        return {"router": (self.experts, self.width), "in": stacked, "out": stacked}

    def mlp(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # Scores in bfloat16 would often tie.
            scores = linear(x.float(), weights[f"{name}.router"])
        best = scores.detach().amax(-1, keepdim=True)
        second = scores.detach().masked_fill(scores == best, -torch.inf).amax(-1, keepdim=True)
        gates = scores.masked_fill(scores < second, -torch.inf).softmax(-1)
        hidden = functional.gelu(linear(x, weights[f"{name}.in"].flatten(1, 2)))
        gated = hidden.unflatten(2, (self.experts, -1)) * gates.to(hidden.dtype).unsqueeze(3)
        return linear(gated.flatten(2), weights[f"{name}.out"].transpose(1, 2).flatten(2))
