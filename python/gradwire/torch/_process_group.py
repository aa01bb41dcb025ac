"""A transport whose collectives run on a PyTorch process group."""

import contextlib
import secrets
import types
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from gradwire import Collectives, Span, Transport
from gradwire.torch import _torch_private

# The array interface has no bfloat16, so its bits are borrowed as float16.
_TYPESTRS = {"uint8": "|u1", "float32": "<f4", "float16": "<f2", "bfloat16": "<f2"}
_MOST_BORROWED = 1 << 16

_NCCL_NAMES = ("nccl", "nccl2", "nccl-legacy")  # In PyTorch 2.16, "nccl" stands for one of the other two.


class GroupTransport(Transport):
    """A transport that knows which of the job's groups it serves."""

    first_rank = 0  # The rank in the whole job of the group's first member.


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The name of the group's backend for each type of device."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))


def transport_of(group: dist.ProcessGroup, device: torch.device) -> GroupTransport:
    """Collective over `group`. A transport for data on `device`.

    With NCCL it queues its collectives on the group itself. With gloo they block, on a thread of the
    Sharer's, so they go over a second set of connections. Either way the group's timeout holds.
    """
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"rank {dist.get_rank()} is not a member of the process group")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"gradwire runs on the CPU and on CUDA, not on {device}")

    backends = backends_of(group)
    name = backends.get(device.type)
    if name not in (*_NCCL_NAMES, "gloo"):
        raise ValueError(f"gradwire needs NCCL or gloo for {device}, but the process group has {backends}")
    timeout = _torch_private.group_timeout(group, device)
    is_gloo = name == "gloo"
    collectives = (
        Gloo(group, device, timeout, *_join_clone(group, device, timeout)) if is_gloo else Nccl(group, device)
    )
    transport = cast(GroupTransport, GroupTransport.over(collectives, timeout=timeout.total_seconds()))
    transport.first_rank = dist.get_global_rank(group, 0)
    return transport


def lone_transport(device: torch.device) -> GroupTransport:
    """For a rank without peers. Unlike an in-process transport, it never waits for the GPU."""
    alone = types.SimpleNamespace(
        rank=0, ranks=1, device=str(device), queued=True, all_to_all=lambda *_: None
    )
    return cast(GroupTransport, GroupTransport.over(cast(Collectives, alone)))


def current_stream(device: torch.device) -> int:
    """The handle of PyTorch's current stream on `device`; 0 on the CPU."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


class _CudaMemory:
    def __init__(self, span: Span) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (span.elements,),
            "typestr": _TYPESTRS[span.dtype],
            "data": (span.address, False),
        }


def _borrow(span: Span, device: torch.device | str) -> torch.Tensor:
    """A tensor over the span's memory, which it does not own."""
    if span.elements == 0:
        return torch.empty(0, dtype=getattr(torch, span.dtype), device=device)
    if str(device) == "cpu":
        return torch.from_numpy(span.numpy())
    tensor = torch.as_tensor(_CudaMemory(span), device=device)
    if tensor.data_ptr() != span.address:
        raise RuntimeError(f"PyTorch copied gradwire's memory, which is therefore not on {device}")
    return tensor.view(getattr(torch, span.dtype))


class _OnGroup:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank: int = group.rank()
        self.ranks: int = group.size()
        self.device = str(device)
        self._device = device
        # These own nothing, so one stays right when its address is freed and used again.
        self._tensors: dict[tuple[int, int, str], torch.Tensor] = {}

    def _tensor(self, span: Span) -> torch.Tensor:
        key = (span.address, span.elements, span.dtype)
        if key not in self._tensors:
            if len(self._tensors) >= _MOST_BORROWED:  # Each change of budget brings new addresses.
                self._tensors.clear()
            self._tensors[key] = _borrow(span, self._device)
        return self._tensors[key]

    def _on(self, stream: int) -> torch.cuda.StreamContext:
        """Nothing may be allocated on the GPU inside: PyTorch's cache would outlive the stream."""
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(self._device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device))


class Nccl(_OnGroup):
    """Without async_op, a collective is ordered on the current stream, and the host goes on."""

    queued = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._group = group
        # PyTorch 2.13 renamed it.
        self._all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

    def all_gather(self, data: Span, stream: int) -> None:
        whole = self._tensor(data)
        with self._on(stream):
            self._gather_in_place(whole)

    def all_to_all(self, sent: Sequence[Span], received: Sequence[Span], stream: int) -> None:
        inputs = [self._tensor(span) for span in sent]
        outputs = [self._tensor(span) for span in received]
        with self._on(stream), self._guarded():
            dist.all_to_all(outputs, inputs, group=self._group)

    def all_reduce(self, data: Span, stream: int) -> None:
        tensor = self._tensor(data)
        with self._on(stream), self._guarded():
            dist.all_reduce(tensor, group=self._group)

    all_reduce_16 = all_reduce

    def all_gather_host(self, data: Span) -> None:
        host = _borrow(data, "cpu")
        whole = host.to(self._device)
        self._gather_in_place(whole)
        host.copy_(whole)

    def _gather_in_place(self, whole: torch.Tensor) -> None:
        part = whole.numel() // self.ranks
        if part > 0:
            with self._guarded():
                self._all_gather(whole, whole.narrow(0, self.rank * part, part), group=self._group)

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        """Around each collective, on its stream. An ordinary group has its own watchdog."""
        return contextlib.nullcontext()


class Connections:
    """gloo's connections among some ranks, in a process group or in its backend."""

    def __init__(self, backend: dist.ProcessGroup | dist.ProcessGroupGloo) -> None:
        self.backend = backend
        self.has_failed = False

    def fail(self, peers: Sequence[int]) -> None:
        """Closes the connections, so that no peer goes on waiting for this rank. Only a timeout does that."""
        self.has_failed = True
        for peer in peers:
            with contextlib.suppress(RuntimeError):  # Nothing is ever sent under the tag 0.
                self.backend.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))


class _Clone(Connections):
    """A second set of connections among a group's ranks, which all of its transports share."""

    def __init__(self, group: dist.ProcessGroup, token: int, timeout: timedelta) -> None:
        # dist.new_group would need all of WORLD. A random prefix also avoids the keys of an earlier attempt,
        # which a store keeps when torchrun restarts the job.
        store = dist.PrefixStore(f"gradwire-{token:x}/", _torch_private.group_store(group))
        super().__init__(dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout))
        self.last_tag = 0


# Closing a gloo connection discards what it has not sent yet, and a slower peer may still need that. So a
# clone lives as long as the group that it was made from, unless it fails.
_clones: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Clone]" = weakref.WeakKeyDictionary()


def _join_clone(group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> tuple[_Clone, int]:
    """Collective. Gives the group's clone, and a tag that no other transport has had on it."""
    clone = _clones.get(group)
    mine = [1, 0] if clone is None else [clone.has_failed, clone.last_tag]
    agreed = torch.tensor([*mine, secrets.randbits(62)], device=device)
    dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
    needs_new, last_tag, token = agreed.tolist()
    if clone is None or needs_new:
        clone = _clones[group] = _Clone(group, token, timeout)
    clone.last_tag = last_tag + 1
    return clone, clone.last_tag


class Gloo(_OnGroup, Collectives):
    """On the caller's group, collectives from the Sharer's thread would race with the caller's own.

    Those of two Sharers would race on the clone too. So a transport only sends and receives, under a tag of
    its own, and the library makes its all-reduce from that.
    """

    queued = False

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        timeout: timedelta,
        connections: Connections,
        tag: int,
    ) -> None:
        super().__init__(group, device)
        self._connections, self._tag = connections, tag
        self._timeout = timeout

    def all_gather(self, data: Span, stream: int) -> None:
        with self._in_host_memory([], [data], stream, reads_outputs=True) as (_, outputs):
            self._gather_in_place(outputs[0])

    def all_to_all(self, sent: Sequence[Span], received: Sequence[Span], stream: int) -> None:
        with self._in_host_memory(sent, received, stream, reads_outputs=False) as (inputs, outputs):
            self._swap(inputs, outputs)

    def all_gather_host(self, data: Span) -> None:
        self._gather_in_place(_borrow(data, "cpu"))

    def _gather_in_place(self, whole: torch.Tensor) -> None:
        parts = whole.tensor_split(self.ranks)
        self._swap([parts[self.rank]] * self.ranks, parts)

    def _swap(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        peers = [(self.rank + distance) % self.ranks for distance in range(1, self.ranks)]
        backend, tag = self._connections.backend, self._tag
        try:
            works = [backend.recv([outputs[peer]], peer, tag) for peer in peers if outputs[peer].numel()]
            works += [backend.send([inputs[peer]], peer, tag) for peer in peers if inputs[peer].numel()]
            for work in works:
                work.wait(self._timeout)
        except BaseException:
            self._connections.fail(peers)
            raise

    @contextlib.contextmanager
    def _in_host_memory(
        self, read: Sequence[Span], written: Sequence[Span], stream: int, *, reads_outputs: bool
    ) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        inputs = [self._tensor(span) for span in read]
        outputs = [self._tensor(span) for span in written]
        if self._device.type == "cpu":
            yield inputs, outputs
            return
        with self._on(stream):
            staged = [
                each.cpu() if reads_outputs else torch.empty_like(each, device="cpu") for each in outputs
            ]
            yield [each.cpu() for each in inputs], staged
            for output, result in zip(outputs, staged, strict=True):
                output.copy_(result)
