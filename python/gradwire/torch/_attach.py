"""The one call for DDP and FSDP2."""

import torch

from gradwire.torch._ddp.setup import attach_to_ddp
from gradwire.torch._fsdp.setup import attach_to_fsdp, is_sharded
from gradwire.torch._handle import Handle


def attach(
    ddp_model: torch.nn.Module,
    bits: float | str = "auto",
    scaler: torch.amp.GradScaler | None = None,
    *,
    exchange: str = "auto",
    guard: bool = False,
    rollback: bool = True,
    node: int | None = None,
    track_dropped: bool = False,
    shaping: bool = True,
    least_bits: float = 1.0,
    slack: float = 0.03,
    rebalance: bool = True,
    pack_residuals: bool | None = None,
) -> Handle:
    """Collective over the model's ranks. From now on its gradients travel at `bits` an element.

    The model is a DistributedDataParallel, or has been given to `fully_shard` with a mesh that has replicas.
    "auto" times the first steps, and takes the most bits that cost no time. Give the GradScaler, if the loss
    is scaled, as `scaler`. The residuals are packed by default if this rank has 2^24 parameters or more. The
    other options are those of Sharer.
    """
    return (attach_to_fsdp if is_sharded(ddp_model) else attach_to_ddp)(
        ddp_model,
        scaler,
        bits=bits,
        exchange=exchange,
        guard=guard,
        rollback=rollback,
        node=node,
        track_dropped=track_dropped,
        shaping=shaping,
        least_bits=least_bits,
        slack=slack,
        rebalance=rebalance,
        pack_residuals=pack_residuals,
    )
