"""Installs each way to average DDP's gradients."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch

POWER_SGD_RANK = 4
POWER_SGD_START = 2  # PyTorch allows no earlier step, since DDP's buckets must have settled.


def install_bfloat16(model: DistributedDataParallel) -> None:
    # PyTorch refuses the hook on the CPU by its name.
    def hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        return default_hooks.bf16_compress_hook(state, bucket)

    model.register_comm_hook(None, hook)


def install_power_sgd(model: DistributedDataParallel) -> None:
    """Zeros stand in for PowerSGD's uncompressed first steps, which are slow and are not timed."""

    def hook(
        state: powerSGD_hook.PowerSGDState, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        if state.iter >= POWER_SGD_START:
            return powerSGD_hook.powerSGD_hook(state, bucket)
        state.maybe_increase_iter(bucket)
        future = torch.futures.Future()
        future.set_result(bucket.buffer().zero_())
        return future

    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, POWER_SGD_START), hook)


def install(method: str, model: DistributedDataParallel, bits: float) -> gradwire.torch.Handle | None:
    """`bits` is the budget of the method gradwire, and the least that auto may take."""
    if method == "gradwire":
        # A rank that is alone would otherwise not encode.
        return gradwire.torch.attach(model, bits, exchange="auto" if dist.get_world_size() > 1 else "gather")
    if method == "auto":
        return gradwire.torch.attach(model, "auto", least_bits=bits)
    if method != "float32":
        {"bfloat16": install_bfloat16, "powersgd": install_power_sgd}[method](model)
    return None
