"""Averages the workers' vectors, exactly or through gradwire."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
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

    def stats(self) -> dict[str, float]:
        """Returns at least a message's `bits` for each element, and a worker's `bytes_per_step`."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Dense(Method):
    def prepare(self) -> None:
        self._rows[0].copy_(self._rows.mean(0))

    def stats(self) -> dict[str, float]:
        workers, elements = self._rows.shape
        return {"bits": 32, "bytes_per_step": ring_bytes(elements, workers)}


class Shared(Method):
    """Each worker is an in-process rank, with its own Sharer, thread and stream."""

    def __init__(self, rows: Tensor, model: Model, bits: float, **options: Any) -> None:
        super().__init__(rows)
        by_rank = [model.split(row) for row in rows]
        specs = [gradwire.TensorSpec(name, tensor.numel()) for name, tensor in by_rank[0].items()]
        with gradwire.Codec(specs, bits=bits, threads=1) as codec:
            self._bits = 8 * codec.message_bytes / model.size()
        self._spans = [
            [gradwire.Span(tensor.data_ptr(), tensor.numel(), "float32") for tensor in tensors.values()]
            for tensors in by_rank
        ]
        # A high priority lets the exchange pass another run's backward pass.
        self._streams = [int(torch.cuda.Stream(priority=-1).cuda_stream) if rows.is_cuda else 0 for _ in rows]
        self._threads = ThreadPoolExecutor(len(rows))
        transports = gradwire.in_process_transports(len(rows), str(rows.device), timeout=TIMEOUT_SECONDS)
        self._sharers = self._on_all_ranks(
            lambda rank: gradwire.Sharer(transports[rank], specs, bits=bits, threads=1, **options)
        )

    def _on_all_ranks(self, call: Callable[[int], Result]) -> list[Result]:
        return list(self._threads.map(call, range(len(self._rows))))

    def _average(self, rank: int) -> None:
        self._sharers[rank].average(self._spans[rank], stream=self._streams[rank])
        self._sharers[rank].synchronize(stream=self._streams[rank])

    def exchange(self) -> None:
        self._on_all_ranks(self._average)

    def stats(self) -> dict[str, float]:
        stats = self._on_all_ranks(lambda rank: self._sharers[rank].stats(stream=self._streams[rank]))
        return {
            "bits": self._bits,
            "bytes_per_step": max(each.bytes_sent / each.steps for each in stats),
            "density": fmean(each.codec.density for each in stats),
        }

    def close(self) -> None:
        """Closes the Sharers now. A finalizer could free their GPU memory during a capture, and break it."""
        self._threads.shutdown()
        for sharer in self._sharers:
            sharer.close()
