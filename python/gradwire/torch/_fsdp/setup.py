"""Finds the replicas of a model that `fully_shard` was given, and puts the hook between them."""

import collections
import socket
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from gradwire import TensorSpec
from gradwire.torch import _replicas, _state, _torch_private
from gradwire.torch._fsdp import boxes, internals
from gradwire.torch._fsdp.handle import ShardedHandle
from gradwire.torch._fsdp.hook import Hook, Shard
from gradwire.torch._fsdp.internals import Unit
from gradwire.torch._outcome import LossScale, Outcome
from gradwire.torch._process_group import lone_transport, transport_of
from gradwire.torch._team import Team

_NEW_MESH = (
    'give fully_shard the mesh init_device_mesh("{device}", ({nodes}, {shards}), '
    'mesh_dim_names=("replicate", "shard"))'
)
_NEW_MESH_IN_TORCHTITAN = (
    "set data_parallel_replicate_degree={nodes} and data_parallel_shard_degree={shards} in torchtitan's "
    "parallelism"
)


class SpansNodesError(ValueError):
    """The shards of one replica lie on several nodes, and there is no other replica."""

    def __init__(self, change: str, **fields: object) -> None:
        super().__init__(
            f"the model is sharded across {fields['nodes']} nodes and has no replicas, so its weights would "
            "still cross them whole, and compressed gradients could not even halve the traffic. Shard inside "
            f"each node, and replicate across them: {change.format(**fields)}"
        )
        self.fields = fields


def is_sharded(model: torch.nn.Module) -> bool:
    """A DDP model that holds a sharded one, such as a frozen teacher, does not count."""
    if not isinstance(model, torch.nn.Module):
        return False
    is_ddp = isinstance(_torch_private.uncompiled(model), DistributedDataParallel)
    return not is_ddp and any(
        isinstance(each, FSDPModule | FullyShardedDataParallel) for each in model.modules()
    )


def units_of(model: torch.nn.Module) -> dict[Unit, str]:
    """With the name of each one's module."""
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise TypeError("FullyShardedDataParallel (FSDP1) is not supported; shard the model with fully_shard")
    modules = {name: module for name, module in model.named_modules() if isinstance(module, FSDPModule)}
    if not modules:
        raise TypeError("the model is not sharded; call fully_shard on it first")
    if torch.__version__ < "2.7":
        raise RuntimeError(f"gradwire needs PyTorch 2.7 or newer for FSDP2, not {torch.__version__}")
    units: dict[int, tuple[Unit, str]] = {}
    for name, module in modules.items():
        for unit in Unit.all_of(module):
            units.setdefault(unit.identity, (unit, name or "the root module"))
    if any(unit.is_taken for unit, _ in units.values()):
        raise RuntimeError("the model has a hook for its all-reduce already")
    if not any(unit.trained_elements() for unit, _ in units.values()):
        raise ValueError("no parameter requires a gradient")
    return dict(units.values())


def attach_to_fsdp(
    model: torch.nn.Module,
    scaler: torch.amp.GradScaler | None,
    roaming: _replicas.Roaming | None = None,
    **options: Any,
) -> ShardedHandle:
    """Collective. `options` are those of Sharer."""
    units = list(units_of(model))
    sizes: collections.Counter[tuple[int, ...]] = collections.Counter()
    for unit in units:
        sizes[_ranks_of(unit.replicas)] += unit.trained_elements()
    ranks = max(sizes, key=lambda ranks: (len(ranks) > 1 and sizes[ranks] > 0, sizes[ranks]))
    served = [unit for unit in units if _ranks_of(unit.replicas) == ranks]
    team = team_of(units, served[0].replicas)
    if not roaming:
        _check_nodes(model, team, served[0], options.get("node"))
    elif any(len(other) > 1 for other in sizes):
        raise ValueError("the mesh has replicas of its own; give fully_shard the mesh of one replica")
    if team.rank == 0 and any(size and len(other) > 1 for other, size in sizes.items() if other != ranks):
        _warn("some parameters have other replicas than most, and FSDP goes on averaging those itself")
    handle = ShardedHandle(*install(model, served, team, scaler, options, roaming))
    if not roaming:  # A shard whose step has failed would leave the others waiting.
        choose_alike(handle)
    return handle


def choose_alike(handle: ShardedHandle) -> None:
    """Collective. The shards share a link and a step, so the trials of one would disturb those of another."""
    handle._sharer.choose_with(Team(None, handle._team.inside).transport())


def team_of(units: Iterable[Unit], replicas: dist.ProcessGroup | None) -> Team:
    meshes = [member.sharded.device_mesh for unit in units for member in unit.members]
    mesh = max(meshes, key=lambda mesh: mesh.size())
    groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim) if mesh.size(dimension) > 1]
    return Team(
        replicas, [group for group in groups if not set(_ranks_of(group)) <= set(_ranks_of(replicas))]
    )


def install(
    model: torch.nn.Module,
    units: Sequence[Unit],
    team: Team,
    scaler: torch.amp.GradScaler | None,
    options: Mapping[str, Any],
    roaming: _replicas.Roaming | None = None,
) -> tuple[Any, ...]:
    """Collective. Gives the arguments of a ShardedHandle."""
    names = {tensor: _torch_private.plain_name(name) for name, tensor in model.named_parameters()}
    members, frozen, numbers = {}, {}, {}
    by_name: dict[str, Shard] = {}  # Weights that were tied after fully_shard have a member for each use.
    for unit in units:
        for member in unit.members:
            name = names[member.in_module]
            if member.sharded.requires_grad:
                shard = by_name.setdefault(name, _shard_of(member, name, unit.reduce_dtype()))
                members[member.identity] = shard
                group = unit.shards
                number = f"shard {group.rank()} of {group.size()}" if group else "shard 0 of 1"
                numbers[shard.spec.name] = number
            else:
                frozen[member.identity] = name
    shards = list(by_name.values())
    specs = [shard.spec for shard in shards]

    device = units[0].device
    loss_scale = LossScale.of(scaler, device)
    sharer = _replicas.make_sharer(
        lone_transport(device) if roaming or team.replicas is None else transport_of(team.replicas, device),
        specs,
        roaming,
        loss_scale=loss_scale.copy if loss_scale else None,
        **_replicas.with_packing(specs, options),
    )
    twins = _find_twins(shards, team)
    if team.rank == 0 and not roaming:
        _replicas.warn_of_route(sharer, options)
    outcome = Outcome(sharer, loss_scale, rollback=options.get("rollback", True))
    hook = Hook(
        sharer,
        team.replicas,
        members,
        twins=twins,
        frozen=frozen,
        units=len(units),
        loss_scale=loss_scale,
        outcome=outcome,
    )
    for unit in units:
        unit.install(hook.reduce)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            internals.follow_passes(module, hook.last_gradients, hook.end_pass, hook.abandon_pass)
    return sharer, hook, outcome, list(by_name), team, twins, numbers


def _shard_of(member: internals.Member, name: str, dtype: torch.dtype) -> Shard:
    if dtype not in _replicas.DTYPES:
        raise ValueError(f"FSDP reduces {name} in {dtype}, not in float32, float16 or bfloat16")
    shape = _torch_private.local_part(member.sharded).shape
    key = boxes.key_at(_state.key_of(name, member.sharded.shape), member.offsets(), shape)
    return Shard(name, member, TensorSpec(key, shape.numel(), _replicas.DTYPES[dtype], tuple(shape)))


def _find_twins(shards: Sequence[Shard], team: Team) -> set[str]:
    """Collective. The keys of the shards that another rank of this replica holds too, as under tensor
    parallelism. Two Sharers may round alike gradients differently, and the copies would drift apart.
    """
    keys = [shard.spec.name for shard in shards if shard.spec.elements > 0]
    holders = collections.Counter(key for each in Team(None, team.inside).gather(keys) for key in each)
    twins = [shard for shard in shards if holders[shard.spec.name] > 1]
    share = sum(shard.spec.elements for shard in twins) / max(sum(each.spec.elements for each in shards), 1)
    if team.rank == 0 and team.size > team.shards and share > 0.01:
        largest = max(twins, key=lambda shard: shard.spec.elements).name
        _warn(
            f"{share:.0%} of this rank's gradient travels dense, since other ranks of its replica hold the "
            f"same shards, such as that of {largest}; shard those over the whole mesh"
        )
    return {shard.spec.name for shard in twins}


def _check_nodes(model: torch.nn.Module, team: Team, unit: Unit, node: int | None) -> None:
    """Collective."""
    places = team.gather(socket.gethostname() if node is None else node)
    nodes = len(set(places))
    if nodes > 1 and team.shards == team.size:
        classes = (kind for module in model.modules() for kind in type(module).__mro__)
        is_titan = any(kind.__module__.startswith("torchtitan.") for kind in classes)
        shards = max(len(_ranks_of(unit.shards)) // nodes, 1)
        change = _NEW_MESH_IN_TORCHTITAN if is_titan else _NEW_MESH
        raise SpansNodesError(change, nodes=nodes, shards=shards, device=unit.device.type)
    if nodes > 1 and team.rank == 0 and len(set(team.of_this_shard(places))) == 1:
        _warn("the shards span the nodes, and the replicas do not; the mesh's first dimension should")


def _ranks_of(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    return (dist.get_rank(),) if group is None else tuple(dist.get_process_group_ranks(group))


def _warn(notice: str) -> None:
    warnings.warn(f"gradwire: {notice}", stacklevel=2)
