"""The communication hook: turns DDP's calls, one for each bucket, into steps of a Sharer."""

# DDP compares the hook's annotations with its own types, so they must not become strings.

import weakref
from collections.abc import Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradwire import Sharer
from gradwire.torch import _torch_private
from gradwire.torch._ddp.layout import Layout
from gradwire.torch._ddp.parameters import Parameter
from gradwire.torch._ddp.unused import UnusedParameters
from gradwire.torch._process_group import current_stream


class LossScale:
    """A GradScaler makes its scale at first use and may replace it, so the Sharer reads a copy."""

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self._scaler = scaler
        self.copy = torch.ones(1, dtype=torch.float32, device=device)

    def refresh(self) -> None:
        if (scale := _torch_private.scale_of(self._scaler)) is not None:
            self.copy.copy_(scale)


class Hook:
    """DDP reads a bucket only in its own callback at the end of backward, or straight after the last bucket.
    Each step is ended before that, on the same stream, so the futures are complete from the start, and no
    error can leave DDP waiting for one.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: Sequence[Parameter],
        sharer: Sharer,
        loss_scale: LossScale | None,
    ) -> None:
        self._ddp = weakref.ref(ddp)  # The reducer holds this object where the collector cannot see it.
        self._group = ddp.process_group
        self._is_static = ddp.static_graph
        self._device = parameters[0].tensor.device
        self._parameters = {id(parameter.tensor): parameter for parameter in parameters}
        self._sharer = sharer
        self._loss_scale = loss_scale
        self._may_skip_buckets = getattr(ddp, "skip_all_reduce_unused_params", False)
        may_lose_results = (
            ddp.find_unused_parameters or ddp.static_graph
        ) and sharer.route().exchange != "dense"
        self._unused = UnusedParameters(ddp, parameters) if may_lose_results else None
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._seen = 0  # Parameters of the step in progress.
        self._started: list[tuple[Layout, torch.Tensor]] = []
        self._unsettled: list[tuple[Layout, torch.Tensor]] = []
        self._joined = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copy of a DDP model would not call gradwire: copy or save its .module instead")

    def gradwire(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """DDP's logs show this method's name."""
        if self._seen == 0:
            self._begin_step()
        tensors = bucket.parameters()
        buffer = bucket.buffer()
        future = self._average_sparse(buffer) if buffer.is_sparse else self._start(tensors, buffer)
        # is_last is never true in the first step of a static graph that has several buckets.
        self._seen += len(tensors)
        if self._seen == len(self._parameters):
            # A callback queued any earlier could belong to the inner backward of a checkpoint.
            if not self._joined:
                _torch_private.after_backward(self._end_backward)
            if not _torch_private.in_gradient_accumulation():
                self._end_step()
        return future

    def settle(self) -> None:
        """Brings the residuals up to date with the last step, which DDP must have finished."""
        step, self._unsettled = self._unsettled, []
        if step and self._unused:
            self._unused.give_back(self._sharer, step, joined=self._joined)

    def _begin_step(self) -> None:
        ddp = self._ddp()
        if ddp is None or ddp.process_group is not self._group or ddp.static_graph != self._is_static:
            raise RuntimeError("the model's process group or static_graph has changed since attach")
        if _torch_private.divides_by_active_ranks(ddp):
            raise RuntimeError(
                "gradwire averages over all ranks: join needs divide_by_initial_world_size=True"
            )
        self.settle()
        self._joined = not _torch_private.in_backward()  # Only Join calls the hook outside backward.
        if self._may_skip_buckets and not self._joined:
            _torch_private.after_backward(self._end_backward)
        if self._loss_scale:
            self._loss_scale.refresh()

    def _start(self, tensors: list[torch.Tensor], buffer: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        key = tuple(map(id, tensors))
        layout = self._layouts.get(key) or self._add_layout(key)
        self._sharer.start(layout.bucket, layout.gradients(buffer), stream=current_stream(self._device))
        self._started.append((layout, buffer))
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(buffer)
        return future

    def _add_layout(self, key: tuple[int, ...]) -> Layout:
        members = set(key)
        if not members <= self._parameters.keys():
            raise RuntimeError(
                "DDP reduces a parameter that the model did not train when gradwire was attached"
            )
        # DDP has rebuilt its buckets. The old ones go first, to keep the peak of memory down.
        self._layouts = {old: each for old, each in self._layouts.items() if members.isdisjoint(old)}
        self._layouts[key] = Layout(self._sharer, [self._parameters[member] for member in key])
        return self._layouts[key]

    def _average_sparse(self, gradient: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        work = dist.all_reduce(gradient.div_(self._group.size()), group=self._group, async_op=True)
        return work.get_future().then(lambda summed: summed.value()[0])

    def _end_step(self) -> None:
        step, self._started, self._seen = self._started, [], 0
        if not step:
            return
        self._sharer.wait(stream=current_stream(self._device))
        for layout, buffer in step:
            layout.deliver(buffer)
        if self._unused:
            self._unsettled = step

    def _end_backward(self) -> None:
        self._end_step()
        if self._unsettled:
            _torch_private.after_backward(self.settle)  # Behind DDP's callback, which is in the queue by now.
