"""The GPT has learned positions, a tied embedding, no biases, and RMS norms without gains."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import corpus
from .model import Examples, Model, linear

INITIAL_STD = 0.02


def normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


@dataclass(frozen=True)
class Gpt(Model):
    """The model computes in bfloat16 on a GPU. An example is `context` + 1 tokens."""

    layers: int = 4
    width: int = 384
    heads: int = 6
    context: int = 256

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        shapes: dict[str, tuple[int, ...]] = {
            "embedding": (corpus.VOCABULARY, width),
            "positions": (self.context, width),
        }
        for layer in range(self.layers):
            shapes[f"{layer}.attention.in"] = (3 * width, width)
            shapes[f"{layer}.attention.out"] = (width, width)
            shapes[f"{layer}.mlp.in"] = (4 * width, width)
            shapes[f"{layer}.mlp.out"] = (width, 4 * width)
        return shapes

    def initial_std(self, name: str) -> float:
        return INITIAL_STD / math.sqrt(2 * self.layers) if name.endswith(".out") else INITIAL_STD

    def attend(self, qkv: Tensor) -> Tensor:
        query, key, value = qkv.view(-1, self.context, 3, self.heads, self.width // self.heads).unbind(2)
        by_head = [part.transpose(1, 2) for part in (normalize(query), normalize(key), value)]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        return mixed.transpose(1, 2).reshape(len(qkv), -1, self.width)

    def predict(self, weights: dict[str, Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = batch[..., :-1].flatten(1), batch[..., 1:].flatten(1)
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda, cache_enabled=False):
            x = weights["embedding"].gather(1, inputs.unsqueeze(2).expand(-1, -1, self.width))
            x = (x.unflatten(1, (-1, self.context)) + weights["positions"].unsqueeze(1)).flatten(1, 2)
            for layer in range(self.layers):
                mixed = self.attend(linear(normalize(x), weights[f"{layer}.attention.in"]))
                x = x + linear(mixed, weights[f"{layer}.attention.out"])
                hidden = functional.gelu(linear(normalize(x), weights[f"{layer}.mlp.in"]))
                x = x + linear(hidden, weights[f"{layer}.mlp.out"])
            return linear(normalize(x), weights["embedding"]), targets


def load_text(path: Path, context: int, device: torch.device) -> Examples:
    """Training examples start at every token; held-out ones follow each other."""
    text = corpus.load(path)
    if min(len(text.train), len(text.held_out)) <= context:
        raise ValueError(f"the corpus is too short for a sequence of {context} tokens")
    train, held_out = (
        torch.from_numpy(part.astype("int16")).to(device).long() for part in (text.train, text.held_out)
    )
    digest = str(text.describe()["sha256"])
    return Examples(train.unfold(0, context + 1, 1), held_out.unfold(0, context + 1, context), digest)
