"""Keeps what DDP would throw away: the result for a parameter that no rank used."""

from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from gradwire import Sharer
from gradwire.torch import _torch_private
from gradwire.torch._ddp.layout import Layout
from gradwire.torch._ddp.parameters import Parameter
from gradwire.torch._process_group import current_stream


class UnusedParameters:
    """Reading DDP's count of each parameter's users waits for the GPU. So it is read only in steps in which
    this rank left a parameter out, and in those DDP has waited for it already.
    """

    def __init__(self, ddp: DistributedDataParallel, parameters: Sequence[Parameter]) -> None:
        self._users = _torch_private.users_of_parameters(ddp)
        self._is_static: bool = ddp.static_graph
        self._unused: set[int] | None = None
        self._count = len(parameters)
        self._used_here: set[torch.Tensor] = set()
        self.hooks = [
            parameter.tensor.register_post_accumulate_grad_hook(self._used_here.add)
            for parameter in ([] if self._is_static else parameters)
        ]

    def forget_pass(self) -> None:
        self._used_here.clear()

    def give_back(self, sharer: Sharer, step: Sequence[tuple[Layout, torch.Tensor]], *, joined: bool) -> None:
        """For use once DDP has finished the step. A rank that has joined put only zeros into it."""
        if sharer._is_resting:  # The results hold nothing from earlier steps.
            self.forget_pass()
            return
        unused = self._find(joined)
        if not unused:
            return
        for layout, buffer in step:
            for index, parameter in enumerate(layout.parameters):
                if parameter.place not in unused:
                    continue
                result = layout.view(buffer, index)
                # A gradient from earlier went into the bucket, and the parameter keeps it. If it is a view of
                # the bucket, the result was delivered and this leaves zero.
                if not joined and parameter.tensor.grad is not None:
                    result = result - parameter.tensor.grad.detach()
                sharer.give_back(parameter.key, result.contiguous(), stream=current_stream(buffer.device))

    def _find(self, joined: bool) -> set[int]:
        if not joined:
            all_used = len(self._used_here) == self._count
            self._used_here.clear()
            if all_used:
                return set()
        if self._unused is None or not self._is_static:
            self._unused = {place for place, users in enumerate(self._users.tolist()) if users == 0}
        return self._unused
