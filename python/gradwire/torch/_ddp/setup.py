"""Puts the hook into a DistributedDataParallel model."""

from typing import Any

import torch

from gradwire.torch import _replicas
from gradwire.torch._ddp.hook import Hook
from gradwire.torch._ddp.parameters import find_ddp, parameters_of
from gradwire.torch._handle import Handle
from gradwire.torch._outcome import LossScale, Outcome
from gradwire.torch._process_group import lone_transport, transport_of
from gradwire.torch._team import Team


def attach_to_ddp(
    model: torch.nn.Module,
    scaler: torch.amp.GradScaler | None,
    roaming: _replicas.Roaming | None = None,
    **options: Any,
) -> Handle:
    """Collective. `options` are those of Sharer."""
    ddp = find_ddp(model)
    parameters = parameters_of(ddp)
    compressed = [parameter for parameter in parameters if not parameter.sparse]
    device = parameters[0].tensor.device
    loss_scale = LossScale.of(scaler, device)
    specs = [parameter.spec for parameter in compressed]
    sharer = _replicas.make_sharer(
        lone_transport(device) if roaming else transport_of(ddp.process_group, device),
        specs,
        roaming,
        loss_scale=loss_scale.copy if loss_scale else None,
        **_replicas.with_packing(specs, options),
    )
    if sharer.rank == 0 and not roaming:
        _replicas.warn_of_route(sharer, options)
    outcome = Outcome(sharer, loss_scale, rollback=options["rollback"])
    outcome.watch([parameter.tensor for parameter in compressed])
    hook = Hook(ddp, parameters, sharer, loss_scale, outcome)
    hook.install(ddp)
    names = [parameter.name for parameter in compressed]
    return Handle(sharer, hook, outcome, names, Team(ddp.process_group))
