"""Defines GPT-2, without dropout. The defaults give the 124M model."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(
        self, layers: int = 12, width: int = 768, vocabulary: int = 50257, context: int = 1024
    ) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.01 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss of sequences of `context` + 1 tokens."""
        x = self.blocks(functional.embedding(tokens[:, :-1], self.embedding) + self.positions)
        logits = functional.linear(x, self.embedding)
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
