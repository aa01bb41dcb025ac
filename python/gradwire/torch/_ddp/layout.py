"""One of DDP's buckets, as a bucket of the Sharer's."""

import itertools
from collections.abc import Sequence

import torch

from gradwire import Sharer, Span
from gradwire.torch._ddp.parameters import Parameter


class Layout:
    """DDP lays each gradient out as its parameter is, for example channels last. The Sharer gets all of them
    in row-major order, through a copy where need be, so its state does not depend on the memory format.
    """

    def __init__(self, sharer: Sharer, parameters: Sequence[Parameter]) -> None:
        """Collective."""
        self.parameters = parameters
        self.bucket = sharer.bucket([parameter.key for parameter in parameters])
        self._offsets = [0, *itertools.accumulate(parameter.tensor.numel() for parameter in parameters)]
        self._copies = {
            index: torch.empty_like(parameter.tensor, memory_format=torch.contiguous_format)
            for index, parameter in enumerate(parameters)
            if _is_permuted(parameter.tensor)
        }
        self._address: int | None = None
        self._spans: list[Span] = []

    def gradients(self, buffer: torch.Tensor) -> list[Span]:
        """What the Sharer is to average in place. `deliver` must follow."""
        if buffer.data_ptr() != self._address:
            self._point_at(buffer)
        for index, copy in self._copies.items():
            copy.copy_(self.view(buffer, index))
        return self._spans

    def deliver(self, buffer: torch.Tensor) -> None:
        for index, copy in self._copies.items():
            self.view(buffer, index).copy_(copy)

    def view(self, buffer: torch.Tensor, index: int) -> torch.Tensor:
        """GradBucket.gradients would ignore the memory format."""
        tensor = self.parameters[index].tensor
        flat = buffer[self._offsets[index] : self._offsets[index + 1]]
        return (
            flat.as_strided(tensor.shape, tensor.stride()) if index in self._copies else flat.view_as(tensor)
        )

    def _point_at(self, buffer: torch.Tensor) -> None:
        dtype = self.parameters[0].tensor.dtype
        if (buffer.numel(), buffer.dtype) != (self._offsets[-1], dtype):
            raise RuntimeError(
                f"the bucket of {self.parameters[0].name} holds {buffer.numel()} {buffer.dtype}, but its "
                f"parameters have {self._offsets[-1]} {dtype}: they have changed since DDP wrapped the model"
            )
        self._address = buffer.data_ptr()
        self._spans = [
            Span(
                (self._copies[index] if index in self._copies else self.view(buffer, index)).data_ptr(),
                parameter.tensor.numel(),
                parameter.dtype,
            )
            for index, parameter in enumerate(self.parameters)
        ]


def _is_permuted(tensor: torch.Tensor) -> bool:
    """A parameter with gaps or overlaps has a row-major gradient."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return not tensor.is_contiguous() and bool(tensor.permute(order).is_contiguous())
