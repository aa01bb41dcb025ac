"""Averages the workers' vectors, exactly or through gradwire."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

import gradwire

from .model import Model

Result = TypeVar("Result")

TIMEOUT_SECONDS = 30


def ring_bytes(elements: int, workers: int) -> float:
    """Returns the bytes that a worker sends in a float32 ring all-reduce."""
    return 2 * 4 * elements * (workers - 1) / workers


class Method:
    """Leaves the mean of `rows`, which has a vector for each worker, in the first row.

    A step calls `prepare` and then `exchange`. A method does its work in either.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def prepare(self) -> None:
        """Queues work on the current stream, for a CUDA graph to capture."""

    def exchange(self) -> None:
        """The trainer calls this once the rows are complete, and it may wait."""

    def applied(self, factor: Tensor) -> None:
        """Names a scalar that holds, at each later exchange, the factor that clipped the last mean."""

    def bytes_per_step(self) -> float:
        """Returns what the busiest worker sends to all others."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Dense(Method):
    def prepare(self) -> None:
        self._rows[0].copy_(self._rows.mean(0))

    def bytes_per_step(self) -> float:
        workers, elements = self._rows.shape
        return ring_bytes(elements, workers)


class Shared(Method):
    """Each worker is an in-process rank, with its own Sharer, thread and stream.

    The residuals are packed, as `attach` packs those of a large model.
    """

    def __init__(self, rows: Tensor, model: Model, bits: float, **options: Any) -> None:
        super().__init__(rows)
        by_rank = [model.split(row) for row in rows]
        specs = [
            gradwire.TensorSpec(name, math.prod(shape), shape=shape) for name, shape in model.shapes().items()
        ]
        options = {"threads": 1, "pack_residuals": True, **options}
        self._factor: gradwire.Span | None = None
        self._spans = [
            [gradwire.Span(tensor.data_ptr(), tensor.numel(), "float32") for tensor in tensors.values()]
            for tensors in by_rank
        ]
        self._streams = [int(torch.cuda.Stream().cuda_stream) if rows.is_cuda else 0 for _ in rows]
        self._threads = ThreadPoolExecutor(len(rows))
        transports = gradwire.in_process_transports(len(rows), str(rows.device), timeout=TIMEOUT_SECONDS)
        self._sharers = self._on_all_ranks(
            lambda rank: gradwire.Sharer(transports[rank], specs, bits=bits, **options)
        )

    def _on_all_ranks(self, call: Callable[[int], Result]) -> list[Result]:
        return list(self._threads.map(call, range(len(self._rows))))

    def _average(self, rank: int) -> None:
        if self._factor is not None:
            self._sharers[rank].applied(self._factor, stream=self._streams[rank])
        self._sharers[rank].average(self._spans[rank], stream=self._streams[rank])
        self._sharers[rank].synchronize(stream=self._streams[rank])

    def exchange(self) -> None:
        self._on_all_ranks(self._average)

    def _copy_residuals(self, rank: int) -> None:
        self._sharers[rank].copy_residuals(self._spans[rank], stream=self._streams[rank])
        self._sharers[rank].synchronize(stream=self._streams[rank])

    def copy_residuals(self) -> None:
        """Overwrites each worker's row with its residuals."""
        self._on_all_ranks(self._copy_residuals)

    def applied(self, factor: Tensor) -> None:
        self._factor = gradwire.Span(factor.data_ptr(), 1, "float32")

    def bytes_per_step(self) -> float:
        stats = self._on_all_ranks(lambda rank: self._sharers[rank].stats(stream=self._streams[rank]))
        return max(each.bytes_sent / each.steps for each in stats)

    def close(self) -> None:
        """Closes the Sharers now. A finalizer could free their GPU memory during a capture, and break it."""
        self._threads.shutdown()
        for sharer in self._sharers:
            sharer.close()
