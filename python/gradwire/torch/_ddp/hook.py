"""The communication hook: turns DDP's calls, one for each bucket, into steps of a Sharer."""

# DDP compares the hook's annotations with its own types, so they must not become strings.

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradwire import Sharer
from gradwire.torch import _torch_private
from gradwire.torch._ddp.layout import Layout
from gradwire.torch._ddp.parameters import Parameter, Wiring
from gradwire.torch._ddp.unused import UnusedParameters
from gradwire.torch._outcome import LossScale, Outcome
from gradwire.torch._process_group import current_stream


class Hook:
    """DDP reads a bucket in its own callback at the end of backward, straight after the last bucket, or in
    finalize_backward. Each step is ended before that, so the futures are complete from the start, and no
    error can leave DDP waiting for one.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: Sequence[Parameter],
        sharer: Sharer,
        loss_scale: LossScale | None,
        outcome: Outcome,
    ) -> None:
        self._ddp = weakref.ref(ddp)  # The reducer holds this object where the collector cannot see it.
        self._group = ddp.process_group
        self._is_static = ddp.static_graph
        self._has_views = ddp.gradient_as_bucket_view
        self._device = parameters[0].tensor.device
        self._parameters = {id(parameter.tensor): parameter for parameter in parameters}
        self._sharer = sharer
        self._loss_scale = loss_scale
        self._outcome = outcome
        self._may_skip_buckets = getattr(ddp, "skip_all_reduce_unused_params", False)
        may_lose_results = (ddp.find_unused_parameters or ddp.static_graph) and not sharer._is_resting
        self._unused = UnusedParameters(ddp, parameters) if may_lose_results else None
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._renews_layouts = False
        self._reformatted: set[int] = set()
        self._thread = threading.get_ident()  # The one that runs the forward passes.
        self._stream: torch.cuda.Stream | None = None  # The one on which the last step ended.

        self._seen: set[int] = set()  # The parameters of the step in progress.
        self._started: list[tuple[Layout, torch.Tensor]] = []
        self._versions: list[int] = []  # Each started buffer's version.
        self._unsettled: list[tuple[Layout, torch.Tensor]] = []
        self._in_pass = False  # From a pass's first bucket to its end. An error leaves it set.
        self._joined = False
        self._is_manual = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copy of a DDP model would not call gradwire: copy or save its .module instead")

    def install(self, ddp: DistributedDataParallel) -> None:
        """All that this puts on the parameters goes when the DDP model does."""
        wiring = Wiring(ddp.module, list(self._parameters.values()))
        ddp.register_comm_hook(self, Hook.gradwire)
        ddp.register_forward_pre_hook(torch.compiler.disable(functools.partial(self._before_forward, wiring)))
        if hasattr(ddp, "finalize_backward"):
            setattr(ddp, "finalize_backward", self._finalize_backward)  # noqa: B010
        hooks = [
            node.register_prehook(functools.partial(self._before_gradient, key))
            for key, node in zip(self._parameters, wiring.nodes, strict=True)
        ]
        weakref.finalize(ddp, _remove, hooks + (self._unused.hooks if self._unused else [])).atexit = False

    def gradwire(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """DDP's logs show this method's name."""
        if not self._seen:
            self._begin_step()
        tensors = bucket.parameters()
        key, buffer = tuple(map(id, tensors)), bucket.buffer()
        self._seen.update(key)
        future = self._average_sparse(buffer) if buffer.is_sparse else self._start(key, buffer)
        # is_last is never true in the first step of a static graph that has several buckets.
        if len(self._seen) == len(self._parameters):
            # A callback queued any earlier could belong to the inner backward of a checkpoint.
            if not self._joined and not self._may_skip_buckets:
                _torch_private.after_backward(self._end_backward)
            if self._is_manual or not _torch_private.in_gradient_accumulation():
                self._end_step()
        return future

    def finish_last_step(self) -> None:
        """Between steps. Deals with what the last step left open, in a failed pass or on a joined rank."""
        if self._in_pass and threading.get_ident() == self._thread and not _torch_private.in_backward():
            self._abandon_step()
        if self._joined:
            self._give_back()

    def _before_forward(self, wiring: Wiring, ddp: DistributedDataParallel, _: Any) -> None:
        if _torch_private.in_backward():  # An activation checkpoint holds the whole model.
            return
        self._thread = threading.get_ident()
        self.finish_last_step()
        if torch.is_grad_enabled():
            wiring.check(ddp.module)

    def _before_gradient(self, key: int, _: Any) -> None:
        if key in self._seen:  # A pass failed, and the caller has since gone round the forward hook.
            self._abandon_step()
        self._outcome.before_pass()

    def _begin_step(self) -> None:
        ddp = self._ddp()
        if ddp is None or ddp.process_group is not self._group or ddp.static_graph != self._is_static:
            raise RuntimeError("the model's process group or static_graph has changed since attach")
        if _torch_private.divides_by_active_ranks(ddp):
            raise RuntimeError(
                "gradwire averages over all ranks: join needs divide_by_initial_world_size=True"
            )
        self._give_back()
        self._joined = not _torch_private.in_backward()  # Only Join calls the hook outside backward.
        self._in_pass = not self._joined
        self._is_manual = getattr(ddp, "require_manual_backward_finalization", False)
        if self._joined:
            self._outcome.before_pass()
        self._outcome.close(self._group if _torch_private.may_have_joined_ranks(ddp) else None)
        if self._may_skip_buckets and not self._joined:
            _torch_private.after_backward(self._end_backward)
        if self._loss_scale:
            self._loss_scale.refresh()

    def _start(self, key: tuple[int, ...], buffer: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        layout = self._layouts.get(key) or self._add_layout(key)
        gradients = layout.gradients(buffer, joined=self._joined)
        self._sharer.start(layout.bucket, gradients, stream=current_stream(self._device))
        self._started.append((layout, buffer))
        self._versions.append(_torch_private.version_of(buffer))
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(buffer)
        return future

    def _add_layout(self, key: tuple[int, ...]) -> Layout:
        members = set(key)
        if not members <= self._parameters.keys():
            raise RuntimeError(
                "DDP reduces a parameter that the model did not train when gradwire was attached"
            )
        # DDP has rebuilt its buckets. All old ones go first, or the new ones would take over their scratch.
        # One that this step has started cannot go yet, so then all are made again in the next.
        if any(not members.isdisjoint(old) for old in self._layouts):
            self._layouts, self._renews_layouts = {}, bool(self._started)
        parameters = [self._parameters[member] for member in key]
        self._layouts[key] = Layout(self._sharer, parameters, self._reformatted, has_views=self._has_views)
        return self._layouts[key]

    def _average_sparse(self, gradient: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        work = dist.all_reduce(gradient.div_(self._group.size()), group=self._group, async_op=True)
        return work.get_future().then(lambda summed: summed.value()[0])

    def _end_step(self) -> None:
        step, self._started, self._versions, self._seen = self._started, [], [], set()
        if not step:
            return
        if self._renews_layouts:
            self._layouts, self._renews_layouts = {}, False
        self._sharer.wait(stream=current_stream(self._device))
        for layout, buffer in step:
            layout.deliver(buffer)
        if self._unused:
            self._unsettled = step
        if self._is_manual and self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)

    def _end_backward(self) -> None:
        self._end_step()
        self._in_pass = False
        if not self._is_manual:
            _torch_private.after_backward(self._delivered)  # Behind DDP's callback, which is queued by now.

    def _finalize_backward(self) -> None:
        """Stands in for DDP's method, which its caller may use as soon as the last bucket is ready."""
        ddp: Any = self._ddp()
        if self._is_manual and self._may_skip_buckets:  # Only the caller knows that no bucket is to come.
            self._end_step()
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        type(ddp).finalize_backward(ddp)
        self._in_pass = False
        self._delivered()

    def _delivered(self) -> None:
        self._give_back()
        self._outcome.delivered()

    def _give_back(self) -> None:
        """DDP must have finished the last step."""
        step, self._unsettled = self._unsettled, []
        if step and self._unused:
            self._unused.give_back(self._sharer, step, joined=self._joined)

    def _abandon_step(self) -> None:
        """Ends and undoes the step of a pass that raised, whose results DDP never delivered."""
        step, versions = self._started, self._versions
        has_stepped = bool(step) or not self._seen
        self._started, self._versions, self._seen, self._unsettled, self._in_pass = [], [], set(), [], False
        if self._unused:
            self._unused.forget_pass()
        self._sharer.wait(stream=current_stream(self._device))
        for (_, buffer), version in zip(step, versions, strict=True):
            # The caller has zeroed gradients that are views of the bucket, perhaps before its result came.
            if _torch_private.version_of(buffer) != version:
                buffer.zero_()
        if has_stepped:
            self._outcome.failed()


def _remove(hooks: Sequence[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
