"""A rank of step_time.py --sharded: a Llama under FSDP2, with a replica on each host."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import gradwire.torch

from .timing import Rank

SEQUENCES = 2
# These are the sizes of Llama 3.2 with 1.24 billion parameters.
LLAMA = {"layers": 16, "width": 2048, "vocabulary": 128256, "context": 1024}
HEAD_WIDTH = 64


class _Copies:
    """Stands in for a collective inside a host. It fills the buffers, but from this rank's own data."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _GatherByCopies(_Copies):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        for place in output_tensor.chunk(group.size()):
            if place.data_ptr() != input_tensor.data_ptr():
                place.copy_(input_tensor)


class _ReduceByCopies(_Copies):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        torch.mean(input_tensor.view(group.size(), -1), 0, out=output_tensor)


class ShardedRank(Rank):
    """The method none has no replicas, and so sends nothing across the hosts."""

    least_timed_steps = 4
    steps_of_first_reviews = 0

    def __init__(self, *arguments: Any, copies: bool, passes: int) -> None:
        super().__init__(*arguments)
        self._copies, self._passes = copies, passes

    def prepare(self, method: str) -> tuple[torch.nn.Module, Callable[[], None]]:
        sizes = self._sizes or LLAMA
        heads = sizes["width"] // HEAD_WIDTH
        config = LlamaConfig(
            vocab_size=sizes["vocabulary"],
            hidden_size=sizes["width"],
            intermediate_size=4 * sizes["width"],
            num_hidden_layers=sizes["layers"],
            num_attention_heads=heads,
            num_key_value_heads=max(heads // 4, 1),
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with self._device:
            model = LlamaForCausalLM(config)
        mesh = self._mesh["shard"] if method == "none" else self._mesh
        policy = MixedPrecisionPolicy(
            torch.bfloat16, torch.float32 if method == "float32" else torch.bfloat16
        )
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
            if self._copies:
                module.set_custom_all_gather(_GatherByCopies())
                module.set_custom_reduce_scatter(_ReduceByCopies())
        if method in ("gradwire", "auto"):
            bits = self._bits if method == "gradwire" else "auto"
            self._handle = gradwire.torch.attach(model, bits, least_bits=self._bits)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=self._on_gpu)
        torch.manual_seed(1 + dist.get_rank())

        def step() -> None:
            for left in reversed(range(self._passes)):
                model.set_requires_gradient_sync(left == 0)
                tokens = torch.randint(config.vocab_size, (SEQUENCES, sizes["context"]), device=self._device)
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, step

    def warm_up(self) -> None:
        self.shards = int(os.environ["LOCAL_WORLD_SIZE"])
        shape = (dist.get_world_size() // self.shards, self.shards)
        self._mesh = init_device_mesh(self._device.type, shape, mesh_dim_names=("replicate", "shard"))
        super().warm_up()

    def weights_of(self, model: torch.nn.Module) -> list[torch.Tensor]:
        return [each.detach().to_local() for each in model.parameters()]
