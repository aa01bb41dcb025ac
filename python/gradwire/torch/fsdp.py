"""FSDP2 inside each node, and a compressed average across nodes."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

import gradwire
from gradwire.torch import _replicas, _state
from gradwire.torch._fsdp_outcome import Outcome, local_part
from gradwire.torch._process_group import current_stream, transport_of
from gradwire.torch._torch_private import FsdpGroup, FsdpParameter

__all__ = ["Handle", "attach"]


def _padded_shape(sharded: torch.Tensor, elements: int) -> tuple[int, ...]:
    """That of a shard in FSDP's buffer, which pads the first dimension."""
    rest = local_part(sharded).shape[1:]
    return (elements // rest.numel(), *rest) if rest.numel() > 0 else ()


class _Unit:
    """The parameters of one `fully_shard` call. FSDP needs their mean at once, so each has its own Sharer."""

    def __init__(self, name: str, group: FsdpGroup, names: Mapping[torch.Tensor, str]) -> None:
        self.name = name
        self.device = group.device
        self.group = group
        self._trained = self._trained_now()
        self.names = [names[sharded] for sharded, _ in self._trained.values()]
        # With the shard in the name, another shard's state is refused.
        shard = f"shard {group.shard_group().rank()} of {group.shard_group().size()}"
        self.tensors = [
            gradwire.TensorSpec(
                f"{_state.key_of(names[sharded], sharded.shape)}, {shard}",
                elements,
                shape=_padded_shape(sharded, elements),
            )
            for sharded, elements in self._trained.values()
        ]

    def _trained_now(self) -> dict[int, FsdpParameter]:
        return {
            index: each for index, each in enumerate(self.group.parameters()) if each.sharded.requires_grad
        }

    def parameters(self) -> list[torch.Tensor]:
        """The sharded parameter of each of `tensors`."""
        now = self.group.parameters()
        return [now[index].sharded for index in self._trained]

    def _split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """The part of each of `tensors`."""
        packed = [index for index in self.group.packing_order() if index in self._trained]
        sizes = [self._trained[index].padded_elements for index in packed]
        parts = dict(zip(packed, flat.split(sizes), strict=True))
        return [parts[index] for index in self._trained]

    def average(self, sharer: gradwire.Sharer | None, outcome: Outcome | None, flat: torch.Tensor) -> None:
        elements = sum(tensor.elements for tensor in self.tensors)
        is_as_attached = self._trained_now().keys() == self._trained.keys()
        if sharer is None or not is_as_attached or flat.numel() != elements:
            raise RuntimeError(
                f"a parameter of {self.name} got no gradient, or was frozen or unfrozen after attach; "
                "call fully_shard on each part of the model that may go unused, "
                "or use set_reduce_scatter_unused_params"
            )
        if flat.is_cuda:  # FSDP allocated it on another stream, and may free it as soon as this returns.
            flat.record_stream(torch.cuda.current_stream(self.device))
        if outcome:
            outcome.before_step(self.name)
        values = flat.float()
        if self.group.sums_replicas():
            values.mul_(sharer.ranks)  # Beforehand, so that residuals have the unit of the result.
        sharer.average(self._split(values), stream=current_stream(self.device))
        if values is not flat:
            flat.copy_(values)


class Handle:
    """What `attach` returns. Its dictionaries have an entry for each module that `fully_shard` was given."""

    def __init__(
        self,
        sharers: Mapping[str, gradwire.Sharer],
        names: Mapping[str, list[str]],
        outcome: Outcome | None,
        device: torch.device,
    ) -> None:
        self._sharers, self._names, self._outcome, self._device = sharers, names, outcome, device

    def applied(self, factor: float | torch.Tensor) -> None:
        """On all ranks alike. As `gradwire.torch.Handle.applied`, for all modules."""
        if not self._outcome:
            raise ValueError("applied needs the option rollback")
        self._outcome.override(factor)

    def set_bits(self, bits: float | str, names: Iterable[str] | None = None) -> None:
        """Collective, with the same arguments. As `gradwire.torch.Handle.set_bits`."""
        stream = current_stream(self._device)
        if names is None:
            for sharer in self._sharers.values():
                sharer.set_bits(bits, stream=stream)
            return
        keys = {
            name: tensor.name
            for module, sharer in self._sharers.items()
            for name, tensor in zip(self._names[module], sharer.tensors, strict=True)
        }
        with next(iter(self._sharers.values()))._failing_together():
            if not (wanted := set(_replicas.keys_of(names, keys))):
                raise ValueError("the list of names is empty")
        for sharer in self._sharers.values():
            if own := [tensor.name for tensor in sharer.tensors if tensor.name in wanted]:
                sharer.set_bits(bits, own, stream=stream)

    def budget(self) -> dict[str, gradwire.Budget]:
        return {name: _replicas.budget_of(each, self._names[name]) for name, each in self._sharers.items()}

    def stats(self) -> dict[str, gradwire.SharerStats]:
        stream = current_stream(self._device)
        return {name: sharer.stats(stream=stream) for name, sharer in self._sharers.items()}

    def health(self) -> dict[str, gradwire.Health]:
        stream = current_stream(self._device)
        return {name: sharer.health(stream=stream) for name, sharer in self._sharers.items()}

    def state_dict(self) -> dict[str, dict[str, torch.Tensor]]:
        """This rank's residuals. They differ on every rank, and so do the keys."""
        if self._outcome:
            self._outcome.update_for_checkpoint()
        return {name: _state.state_of(sharer) for name, sharer in self._sharers.items()}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
        """Collective. For another number of nodes, merge each entry over this shard's old ranks.

        Modules are loaded in turn, so after an error load a sound state before training on.
        """
        with _state.failing_together(next(iter(self._sharers.values()))):
            if different := sorted(state_dict.keys() ^ self._sharers.keys()):
                raise ValueError(f"the state and the model differ in these sharded modules: {different}")
        for name, sharer in self._sharers.items():
            _state.restore(sharer, state_dict[name])
        if self._outcome:
            self._outcome.resumed()


def _find_units(model: torch.nn.Module) -> dict[Any, _Unit]:
    """Maps FSDP's modules to their units. A module without parameters of its own is left out."""
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise TypeError("FullyShardedDataParallel (FSDP1) is not supported; shard the model with fully_shard")
    modules = {name: module for name, module in model.named_modules() if isinstance(module, FSDPModule)}
    if not modules:
        raise TypeError("the model is not sharded; call fully_shard on it first")
    if not hasattr(FSDPModule, "set_all_reduce_hook"):
        raise RuntimeError(
            f"gradwire needs PyTorch 2.7 or newer for FSDP2: {torch.__version__} has no set_all_reduce_hook"
        )

    names = {parameter: name for name, parameter in model.named_parameters()}
    unclaimed = dict(names)
    units, seen = {}, set()
    for name, module in modules.items():
        fsdp_groups = FsdpGroup.all_of(module)
        if len(fsdp_groups) > 1:
            raise ValueError(f"{name or 'the model'} is sharded over several meshes, which is not supported")
        if not fsdp_groups or fsdp_groups[0].identity in seen:
            continue
        fsdp_group = fsdp_groups[0]
        seen.add(fsdp_group.identity)
        if fsdp_group.has_replicas:
            raise ValueError(
                "FSDP's mesh spans the replicas, so it would send whole gradients across nodes by itself; "
                "give fully_shard only the dimension inside the node"
            )
        if fsdp_group.has_hook:
            raise RuntimeError("the model has an all-reduce hook already")
        for member in fsdp_group.parameters():
            if member.sharded not in names:
                raise RuntimeError("the model is unsharded now; attach before its first forward pass")
            unclaimed.pop(member.sharded, None)
        units[module] = _Unit(name or "the root module", fsdp_group, names)
    if strays := [name for parameter, name in unclaimed.items() if parameter.requires_grad]:
        raise ValueError(f"FSDP does not manage {strays}, so nothing would average their gradients")
    if not any(unit.tensors for unit in units.values()):
        raise ValueError("no parameter requires a gradient")
    return units


def _parameters_of(units: Iterable[_Unit]) -> list[torch.Tensor]:
    return [parameter for unit in units for parameter in unit.parameters()]


def attach(
    model: torch.nn.Module, group: dist.ProcessGroup, *, bits: float | str = 1.0, **sharer_options: Any
) -> Handle:
    """Collective. Averages each shard's gradient over `group`, after FSDP's reduce-scatter inside the node.

    Shard `model` over the ranks of one node only. `group` holds the ranks that have this rank's shard, one on
    each node; all get the parameters and buffers of its first. `sharer_options` are those of
    `gradwire.Sharer`. A divide factor means what it does under hybrid sharding. A loss scaler is not
    supported: use bfloat16.
    """
    for option in sorted({"scaler", "loss_scale"} & sharer_options.keys()):
        raise TypeError(f"{option} is not supported with FSDP, whose modules are averaged one by one")
    units = _find_units(model)
    replicas = set(dist.get_process_group_ranks(group))
    for unit in units.values():
        both = replicas & set(dist.get_process_group_ranks(unit.group.shard_group()))
        if both != {dist.get_rank()}:
            raise ValueError(
                f"the ranks {sorted(both)} hold different shards of {unit.name}, and cannot be averaged; "
                "pass the group across nodes"
            )
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("the model is on the meta device; initialise its weights before attach")

    device = next(iter(units.values())).device
    transport = transport_of(group, device)
    trained = [unit for unit in units.values() if unit.tensors]
    # Each module chooses its own bits, and together they may spend the slack only once.
    slack = sharer_options.pop("slack", 0.03) / len(trained)
    sharers = {
        unit.name: _replicas.make_sharer(transport, unit.tensors, bits=bits, slack=slack, **sharer_options)
        for unit in trained
    }
    with torch.no_grad():
        _replicas.copy_from_first_rank(map(local_part, tensors), group, device)
    outcome = None
    if sharer_options.get("rollback", True):
        outcome = Outcome(sharers, functools.partial(_parameters_of, list(units.values())), device)
    for module, unit in units.items():
        module.set_all_reduce_hook(functools.partial(unit.average, sharers.get(unit.name), outcome))
    return Handle(sharers, {unit.name: unit.names for unit in trained}, outcome, device)
