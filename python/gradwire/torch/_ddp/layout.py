"""One of DDP's buckets, as a bucket of the Sharer's."""

import itertools
from collections.abc import Sequence

import torch

from gradwire import Sharer, Span
from gradwire.torch._ddp.parameters import Parameter


class _OwningSpan(Span):
    """The Sharer keeps its arguments until a step ends. After an error in backward, DDP may go sooner."""

    memory: object


class Layout:
    """DDP lays each gradient out as its parameter is, for example channels last. The Sharer gets all of them
    in row-major order, through a copy where need be, so its state does not depend on the memory format.

    DDP fills a bucket in the format that a parameter had when the bucket was made, and reads it in the one
    that it has now. So once a format has changed, the gradient is taken from `.grad`. `reformatted` holds the
    places of such parameters, and outlives the buckets.
    """

    def __init__(
        self, sharer: Sharer, parameters: Sequence[Parameter], reformatted: set[int], *, has_views: bool
    ) -> None:
        """Collective. `has_views` is DDP's gradient_as_bucket_view."""
        self.parameters = parameters
        self.bucket = sharer.bucket([parameter.key for parameter in parameters])
        self._reformatted = reformatted
        self._has_views = has_views
        self._offsets = [0, *itertools.accumulate(parameter.tensor.numel() for parameter in parameters)]
        self._strides = [_in_bucket(each.tensor.shape, each.strides) for each in parameters]
        self._copies: dict[int, torch.Tensor] = {}
        self._address: int | None = None
        self._spans: list[Span] = []

    def gradients(self, buffer: torch.Tensor, *, joined: bool) -> list[Span]:
        """What the Sharer is to average in place. `deliver` must follow."""
        for index, parameter in enumerate(self.parameters):
            is_other = parameter.tensor.stride() != parameter.strides
            if is_other or parameter.place in self._reformatted:
                self._reformatted.add(parameter.place)
                if index not in self._copies:
                    self._address = None
        if buffer.data_ptr() != self._address:
            self._point_at(buffer)
        for index, copy in self._copies.items():
            is_reformatted = self.parameters[index].place in self._reformatted and not joined
            if is_reformatted:
                self._take_from_parameter(buffer, index)
            else:
                copy.copy_(self.view(buffer, index))
        first = _OwningSpan(*self._spans[0])
        first.memory = (buffer, self._copies)
        return [first, *self._spans[1:]]

    def deliver(self, buffer: torch.Tensor) -> None:
        for index, copy in self._copies.items():
            self.view(buffer, index).copy_(copy)

    def view(self, buffer: torch.Tensor, index: int) -> torch.Tensor:
        """GradBucket.gradients would ignore the memory format."""
        tensor = self.parameters[index].tensor
        flat = buffer[self._offsets[index] : self._offsets[index + 1]]
        strides = self._strides[index]
        return flat.view(tensor.shape) if strides is None else flat.as_strided(tensor.shape, strides)

    def _take_from_parameter(self, buffer: torch.Tensor, index: int) -> None:
        tensor = self.parameters[index].tensor
        if (gradient := tensor.grad) is None:
            self._copies[index].zero_()
            if self._has_views:  # The view that DDP will hand out has not changed.
                return
        else:
            self._copies[index].copy_(gradient.detach())
            if gradient.data_ptr() == self.view(buffer, index).data_ptr():
                tensor = gradient
        self._strides[index] = _in_bucket(tensor.shape, tensor.stride())

    def _point_at(self, buffer: torch.Tensor) -> None:
        dtype = self.parameters[0].tensor.dtype
        if (buffer.numel(), buffer.dtype) != (self._offsets[-1], dtype):
            raise RuntimeError(
                f"the bucket of {self.parameters[0].name} holds {buffer.numel()} {buffer.dtype}, but its "
                f"parameters have {self._offsets[-1]} {dtype}: they have changed since DDP wrapped the model"
            )
        for index, parameter in enumerate(self.parameters):
            needs_copy = self._strides[index] is not None or parameter.place in self._reformatted
            if needs_copy and index not in self._copies:
                self._copies[index] = buffer.new_empty(parameter.tensor.shape)
        self._address = buffer.data_ptr()
        self._spans = [
            Span(
                (self._copies[index] if index in self._copies else self.view(buffer, index)).data_ptr(),
                parameter.tensor.numel(),
                parameter.dtype,
            )
            for index, parameter in enumerate(self.parameters)
        ]


def _in_bucket(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The strides of a gradient, or None if it is row-major, as for a parameter with gaps or overlaps."""
    dimensions = [dimension for dimension, size in enumerate(shape) if size > 1]
    innermost_first = sorted(dimensions, key=strides.__getitem__)
    elements = 1
    for dimension in innermost_first:
        if strides[dimension] != elements:
            return None
        elements *= shape[dimension]
    return None if innermost_first == dimensions[::-1] else strides
