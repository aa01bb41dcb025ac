"""The baselines are PowerSGD and top-k in plain PyTorch, with error feedback. They only count their bytes."""

import math

import torch
from torch import Tensor

from .methods import Method, ring_bytes
from .model import Model

TOP_K_ENTRY_BITS = 32 + 16  # An entry is an index and a bfloat16.


def orthonormalize(rows: Tensor) -> None:
    """Runs Gram-Schmidt in place, which unlike a QR factorization is sure not to wait for the GPU."""
    for index, row in enumerate(rows):
        row.div_(row.norm() + 1e-20)
        if len(later := rows[index + 1 :]):
            later.sub_((later * row).sum(1, keepdim=True) * row)


class PowerSgd(Method):
    """Each step makes one power iteration, started from the last step's factor (Vogels et al., 2019).

    As in PyTorch's hook, a tensor that it would not halve is sent whole. A worker's share of the result is
    taken to be the result, so only the mean of the workers' errors matters, and only that is kept.
    """

    def __init__(self, rows: Tensor, model: Model, rank: int) -> None:
        super().__init__(rows)
        generator = torch.Generator().manual_seed(0)
        self._factored = []
        self._elements_sent = 0
        for tensor in model.split(rows[0]).values():
            matrix = tensor.view(len(tensor), -1)
            in_factors = rank * sum(matrix.shape)
            if 2 * in_factors < matrix.numel():
                right = torch.randn(rank, matrix.shape[1], generator=generator).to(rows.device)
                self._factored.append((matrix, torch.zeros_like(matrix), right))
                self._elements_sent += in_factors
            else:
                self._elements_sent += matrix.numel()

    def prepare(self) -> None:
        self._rows[0].copy_(self._rows.mean(0))
        for matrix, error, right in self._factored:
            error.add_(matrix)
            left = right @ error.T
            orthonormalize(left)
            right.copy_(left @ error)
            matrix.copy_(left.T @ right)
            error.sub_(matrix)

    def bytes_per_step(self) -> float:
        return ring_bytes(self._elements_sent, len(self._rows))


class TopK(Method):
    """Each worker sends the largest magnitudes of its whole vector to all others."""

    def __init__(self, rows: Tensor, bits: float) -> None:
        super().__init__(rows)
        self._count: int = min(math.ceil(rows.shape[1] * bits / TOP_K_ENTRY_BITS), rows.shape[1])
        self._errors = torch.zeros_like(rows)

    def exchange(self) -> None:
        self._errors.add_(self._rows)
        places = self._errors.abs().topk(self._count, sorted=False).indices
        sent = self._errors.gather(1, places).bfloat16().float()
        self._errors.scatter_add_(1, places, -sent)
        self._rows[0].zero_().index_add_(0, places.flatten(), sent.flatten(), alpha=1 / len(sent))

    def bytes_per_step(self) -> float:
        return (len(self._rows) - 1) * self._count * TOP_K_ENTRY_BITS / 8
