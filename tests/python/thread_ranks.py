"""Ranks on threads, without PyTorch: in-process ones, and ones whose collectives are written in Python."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradwire

DEADLINE = 30


def on_all(transports, body):
    """The results of body(transport), each from a thread of its own."""
    with ThreadPoolExecutor(len(transports)) as pool:
        return list(pool.map(body, transports))


class OnlyAllToAll(gradwire.Collectives):
    device = "cpu"
    queued = False

    def __init__(self, rank, boxes):
        self.rank, self.ranks, self.boxes = rank, len(boxes), boxes

    def read(self, span):
        return span.numpy().copy()

    def write(self, span, values):
        span.numpy()[:] = values

    def swap(self, parts):
        for peer, part in enumerate(parts):
            self.boxes[peer][self.rank].put(part)
        return [box.get(timeout=DEADLINE) for box in self.boxes[self.rank]]

    def all_to_all(self, sent, received, stream):
        for span, part in zip(received, self.swap([self.read(span) for span in sent]), strict=True):
            self.write(span, part)


class AllFour(OnlyAllToAll):
    def all_gather(self, data, stream):
        mine = np.split(self.read(data), self.ranks)[self.rank]
        self.write(data, np.concatenate(self.swap([mine] * self.ranks)))

    def all_reduce(self, data, stream):
        self.write(data, sum(self.swap([self.read(data)] * self.ranks)))

    def all_gather_host(self, data):
        self.all_gather(data, 0)


class Queued(AllFour):
    queued = True


class OnCuda(OnlyAllToAll):
    device = "cuda:0"

    def tensor(self, span):
        import torch

        interface = {"version": 2, "shape": (span.elements,), "typestr": "|u1", "data": (span.address, False)}
        return torch.as_tensor(CudaArray(interface), device=self.device)

    def read(self, span):
        return self.tensor(span).cpu() if span.elements else None

    def write(self, span, values):
        import torch

        if span.elements:
            self.tensor(span).copy_(values)
            torch.cuda.current_stream().synchronize()


class CudaArray:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface


def collectives(kind, ranks=3):
    boxes = [[queue.SimpleQueue() for _ in range(ranks)] for _ in range(ranks)]
    return [kind(rank, boxes) for rank in range(ranks)]


def transports_over(kind, ranks=3):
    return [gradwire.Transport.over(each, timeout=DEADLINE) for each in collectives(kind, ranks)]


def torch_with_gpu():
    import pytest

    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch
