"""The Llama has rotary positions, grouped keys and values, and a tied embedding.

It computes what Transformers' does, but a CUDA graph can hold it. The default sizes are SmolLM2-135M's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .model import INITIAL_STD, Classifier, Shapes, Weights, attend, linear, look_up, mixed_precision

NORM_EPSILON = 1e-5
ROTARY_BASE = 1e5


def normalize(x: Tensor, gains: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON) * gains.unsqueeze(1)


def rotate(x: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    """Turns each feature of the first half together with its match in the second."""
    cosines, signed_sines = (each.to(x.dtype) for each in turns)
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), signed_sines)


@dataclass(frozen=True)
class Llama(Classifier):
    """An example is `context` + 1 tokens."""

    vocabulary: int = 49152
    layers: int = 30
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    key_heads: int = 3
    context: int = 512

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def shapes(self) -> Shapes:
        width, keys = self.width, self.key_heads * self.head_width
        of_layer: Shapes = {
            "query": (width, width),
            "key": (keys, width),
            "value": (keys, width),
            "out": (width, width),
            "gate": (self.hidden, width),
            "up": (self.hidden, width),
            "down": (width, self.hidden),
            "attention_norm": (width,),
            "mlp_norm": (width,),
        }
        layers = {f"{at}.{name}": shape for at in range(self.layers) for name, shape in of_layer.items()}
        return {"embedding": (self.vocabulary, width), **layers, "last_norm": (width,)}

    def initialize(self, name: str, weight: Tensor) -> None:
        if name.endswith("norm"):
            weight.fill_(1)
        else:
            weight.mul_(INITIAL_STD)

    def turns(self, device: torch.device) -> tuple[Tensor, Tensor]:
        speeds = ROTARY_BASE ** -(torch.arange(0, self.head_width, 2, device=device) / self.head_width)
        angles = torch.arange(self.context, device=device).view(-1, 1, 1) * speeds
        return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)

    def attention(self, x: Tensor, weights: Weights, layer: int, turns: tuple[Tensor, Tensor]) -> Tensor:
        query, key, value = (
            linear(x, weights[f"{layer}.{name}"]).unflatten(1, (-1, self.context)).flatten(0, 1)
            for name in ("query", "key", "value")
        )
        query, key, value = (each.unflatten(2, (-1, self.head_width)) for each in (query, key, value))
        mixed = attend(rotate(query, turns), rotate(key, turns), value)
        return linear(mixed.reshape(x.shape), weights[f"{layer}.out"])

    def mlp(self, x: Tensor, weights: Weights, layer: int) -> Tensor:
        gate, up = (linear(x, weights[f"{layer}.{name}"]) for name in ("gate", "up"))
        return linear(functional.silu(gate) * up, weights[f"{layer}.down"])

    def predict(self, weights: Weights, batch: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = batch[..., :-1].flatten(1), batch[..., 1:].flatten(1)
        turns = self.turns(batch.device)
        with mixed_precision(batch):
            x = look_up(weights["embedding"], inputs)
            for layer in range(self.layers):
                x = x + self.attention(
                    normalize(x, weights[f"{layer}.attention_norm"]), weights, layer, turns
                )
                x = x + self.mlp(normalize(x, weights[f"{layer}.mlp_norm"]), weights, layer)
            return linear(normalize(x, weights["last_norm"]), weights["embedding"]), targets
