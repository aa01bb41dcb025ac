"""FSDP2 on a mesh without replicas, and a compressed average over a group that the caller names.

On a mesh with replicas, use `gradwire.torch.attach`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from gradwire import SharerStats
from gradwire.torch import _replicas, _torch_private
from gradwire.torch._fsdp import setup
from gradwire.torch._fsdp.handle import ShardedHandle
from gradwire.torch._room import Room
from gradwire.torch._state import rank_key

__all__ = ["Handle", "attach"]

_COUNTS = ("bytes_sent", "in_node_bytes", "dense_bytes", "dense_own_type_bytes")
_SECONDS = ("encode_seconds", "exchange_seconds", "decode_seconds")


class Handle(ShardedHandle):
    """What `attach` returns."""

    def __init__(self, elements: Mapping[str, int], *parts: Any) -> None:
        super().__init__(*parts)
        self._elements = elements

    def stats(self) -> dict[str, SharerStats]:  # type: ignore[override]
        """Local. For each sharded module, its share by elements of the bytes and seconds."""
        rest, elements, shares = super().stats(), sum(self._elements.values()), {}
        for module, own in self._elements.items():
            part: dict[str, Any] = {name: getattr(rest, name) * own // elements for name in _COUNTS}
            part |= {name: getattr(rest, name) * own / elements for name in _SECONDS}
            shares[module] = dataclasses.replace(rest, **part)
            rest = dataclasses.replace(rest, **{name: getattr(rest, name) - part[name] for name in part})
            elements -= own
        return shares

    def state_dict(self) -> dict[str, dict[str, torch.Tensor]]:
        """Local. It has an entry for each sharded module, and the first holds this rank's whole state."""
        entries: dict[str, dict[str, torch.Tensor]] = {module: {} for module in self._elements}
        entries[next(iter(entries))][rank_key(self._sharer)] = self._state().as_subclass(Room)
        return entries


def attach(
    model: torch.nn.Module,
    group: dist.ProcessGroup,
    *,
    bits: float | str = 1.0,
    scaler: torch.amp.GradScaler | None = None,
    **sharer_options: Any,
) -> Handle:
    """Collective. Averages each shard's gradient over `group`, after FSDP's reduce-scatter inside the node.

    Shard `model` over the ranks of one node only. `group` holds the ranks that have this rank's shard, one on
    each node; all get the parameters and buffers of its first. `sharer_options` are those of
    `gradwire.Sharer`. A divide factor means what it does under hybrid sharding.
    """
    units = setup.units_of(model)
    replicas = set(dist.get_process_group_ranks(group))
    elements: dict[str, int] = {}
    for unit, name in units.items():
        if unit.replicas is not None:
            raise ValueError("FSDP's mesh has replicas of its own; call gradwire.torch.attach(model) instead")
        if (both := replicas & set(dist.get_process_group_ranks(unit.shards))) != {dist.get_rank()}:
            raise ValueError(
                f"the ranks {sorted(both)} hold different shards of {name}, and cannot be averaged; "
                "pass the group across nodes"
            )
        if any(member.in_module is not member.sharded for member in unit.members):
            raise RuntimeError("the model is unsharded now; attach before its first forward pass")
        if unit.trained_elements():
            elements[name] = elements.get(name, 0) + unit.trained_elements()
    managed = {member.sharded for unit in units for member in unit.members}
    if strays := [
        name for name, each in model.named_parameters() if each.requires_grad and each not in managed
    ]:
        raise ValueError(f"FSDP does not manage {strays}, so nothing would average their gradients")
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("the model is on the meta device; initialise its weights before attach")

    team = setup.team_of(units, group)
    handle = Handle(
        elements, *setup.install(model, list(units), team, scaler, {"bits": bits, **sharer_options})
    )
    setup.choose_alike(handle)
    with torch.no_grad():
        _replicas.copy_from_first_rank(
            map(_torch_private.local_part, tensors), group, next(iter(units)).device
        )
    return handle
