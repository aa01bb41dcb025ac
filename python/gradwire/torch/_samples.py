"""Reads the same few elements of many tensors, in a few launches and without waiting for the GPU."""

import operator
from collections.abc import Mapping, Sequence

import torch

_MOST_ELEMENTS = 256
_LONG_DIMENSION = 32


class Sampler:
    """A tensor's sample lies on a diagonal, so it is one strided view whatever the memory format."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._device = tensors[0].device
        self._shapes = [tensor.shape for tensor in tensors]
        self._diagonals = [_diagonal(shape) for shape in self._shapes]
        self._zeros = [
            tensor.new_zeros(count) for tensor, (count, _) in zip(tensors, self._diagonals, strict=True)
        ]
        # torch.cat takes a launch for each tensor unless all have one type.
        self._rows_by_type: dict[torch.dtype, list[int]] = {}
        for row, tensor in enumerate(tensors):
            self._rows_by_type.setdefault(tensor.dtype, []).append(row)
        columns = torch.arange(max(count for count, _ in self._diagonals), device="cpu")
        places, first = {}, 0
        for rows in self._rows_by_type.values():
            for row in rows:
                count = self._diagonals[row][0]
                places[row] = first + columns % count
                first += count
        self._places = torch.stack([places[row] for row in range(len(tensors))]).to(self._device)

    def take(self, tensors: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """A float32 matrix with a row for each tensor, in which a short sample repeats.

        The keys are rows. One that is left out is zero, as is one whose tensor has changed in kind.
        """
        pieces = list(self._zeros)
        for row, tensor in tensors.items():
            count, steps = self._diagonals[row]
            if steps is not None and self._can_take(row, tensor):
                pieces[row] = tensor.as_strided((count,), (sum(map(operator.mul, steps, tensor.stride())),))
        parts = [torch.cat([pieces[row] for row in rows]).float() for rows in self._rows_by_type.values()]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).take(self._places)

    def _can_take(self, row: int, tensor: torch.Tensor) -> bool:
        return (
            tensor.layout is torch.strided
            and tensor.shape == self._shapes[row]
            and tensor.device == self._device
        )


def _diagonal(shape: torch.Size) -> tuple[int, list[int] | None]:
    """Gives its length, and its step in each dimension, or None for an empty tensor.

    It crosses every long dimension, since a single row may be zero for good.
    """
    if 0 in shape:
        return 1, None
    crossed = [size for size in shape if size >= _LONG_DIMENSION] or [max(shape, default=1)]
    count = min(_MOST_ELEMENTS, *crossed)
    return count, [(size - 1) // max(count - 1, 1) for size in shape]
