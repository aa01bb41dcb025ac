"""A transport whose collectives run on a PyTorch process group."""

import contextlib
import secrets
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradwire import Span, Transport

_TYPESTRS = {"uint8": "|u1", "float32": "<f4"}

# Closing a gloo connection discards what it has not sent yet, and a slower peer may still need that. So a
# clone lives as long as the group that it was made from.
_clones: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[Any]]" = weakref.WeakKeyDictionary()


def transport_of(group: dist.ProcessGroup, device: torch.device) -> Transport:
    """Collective over `group`. A transport for data on `device`.

    With NCCL it queues its collectives on the group itself. With gloo they block, on a thread of the
    Sharer's, so they go over connections of their own. Either way the group's timeout holds.
    """
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"rank {dist.get_rank()} is not a member of the process group")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"gradwire runs on the CPU and on CUDA, not on {device}")

    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    name = backends.get(device.type)
    if name not in ("nccl", "gloo"):
        raise ValueError(f"gradwire needs NCCL or gloo for {device}, but the process group has {backends}")
    backend = group._get_backend(device)
    timeout = getattr(backend, "wrapped_pg", backend).options._timeout  # TORCH_DISTRIBUTED_DEBUG wraps it.
    collectives = _Nccl(group, device) if name == "nccl" else _Gloo(group, device, timeout)
    return Transport.over(collectives, timeout=timeout.total_seconds())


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
    return tensor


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
            self._tensors[key] = _borrow(span, self._device)
        return self._tensors[key]

    def _on(self, stream: int) -> torch.cuda.StreamContext:
        """Nothing may be allocated on the GPU inside: PyTorch's cache would outlive the stream."""
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(self._device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device))


class _Nccl(_OnGroup):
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
        with self._on(stream):
            dist.all_to_all(outputs, inputs, group=self._group)

    def all_reduce(self, data: Span, stream: int) -> None:
        tensor = self._tensor(data)
        with self._on(stream):
            dist.all_reduce(tensor, group=self._group)

    def all_gather_host(self, data: Span) -> None:
        host = _borrow(data, "cpu")
        whole = host.to(self._device)
        self._gather_in_place(whole)
        host.copy_(whole)

    def _gather_in_place(self, whole: torch.Tensor) -> None:
        part = whole.numel() // self.ranks
        if part > 0:
            self._all_gather(whole, whole.narrow(0, self.rank * part, part), group=self._group)


class _Gloo(_OnGroup):
    """On the caller's group, collectives from the Sharer's thread would race with the caller's own."""

    queued = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        super().__init__(group, device)
        # dist.new_group would need all of WORLD. A random prefix also avoids the keys of an earlier attempt,
        # which a store keeps when torchrun restarts the job.
        token = torch.tensor([secrets.randbits(63)], device=device)
        dist.broadcast(token, dist.get_global_rank(group, 0), group=group)
        store = dist.distributed_c10d._get_process_group_store(group)
        self._clone = dist.ProcessGroupGloo(
            dist.PrefixStore(f"gradwire-{int(token):x}/", store), self.rank, self.ranks, timeout
        )
        _clones.setdefault(group, []).append(self._clone)

    def all_gather(self, data: Span, stream: int) -> None:
        with self._in_host_memory([], [data], stream, reads_outputs=True) as (_, outputs):
            self._gather_in_place(outputs[0])

    def all_to_all(self, sent: Sequence[Span], received: Sequence[Span], stream: int) -> None:
        with self._in_host_memory(sent, received, stream, reads_outputs=False) as (inputs, outputs):
            self._swap(inputs, outputs)

    def all_reduce(self, data: Span, stream: int) -> None:
        with self._in_host_memory([], [data], stream, reads_outputs=True) as (_, outputs):
            self._clone.allreduce(outputs).wait()

    def all_gather_host(self, data: Span) -> None:
        self._gather_in_place(_borrow(data, "cpu"))

    def _gather_in_place(self, whole: torch.Tensor) -> None:
        parts = whole.tensor_split(self.ranks)
        self._swap([parts[self.rank]] * self.ranks, parts)

    def _swap(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        peers = [(self.rank + distance) % self.ranks for distance in range(1, self.ranks)]
        works = [self._clone.recv([outputs[peer]], peer, 0) for peer in peers if outputs[peer].numel()]
        works += [self._clone.send([inputs[peer]], peer, 0) for peer in peers if inputs[peer].numel()]
        for work in works:
            work.wait()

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
