"""Times sparsifiers as people write them in PyTorch, on Gaussian data, as baselines for the codec."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from jsonl import Row
from report.codec import Document

DENSITIES = (0.01, 0.1)
RANKS = 8
ENTRY_BITS = 64 + 32  # An entry is an int64 index and a float32 value.

Message = tuple[torch.Tensor, torch.Tensor]


class Sparsifiers:
    def __init__(self, device: str, elements: int) -> None:
        self.device = device
        self.elements = elements
        self.residual, self.gradient = (torch.randn(elements, device=device) for _ in range(2))
        self.noise = torch.randn(elements + 4096, device=device)
        self.draws = 0
        self.ballast = torch.empty(400 * 2**20 if device == "cuda" else 0, dtype=torch.uint8, device=device)

    def median_ms(self, work: Callable[[], Any], prepare: Callable[[], Any] = lambda: None) -> float:
        """Times `work` as the program does: on a GPU by events, behind a fill that empties L2."""
        warm_up, timed = (3, 21) if self.device == "cuda" else (1, 3)
        times = []
        for _ in range(warm_up + timed):
            prepare()
            if self.device == "cuda":
                start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                self.ballast.fill_(1)
                start.record()
                work()
                stop.record()
                stop.synchronize()
                times.append(start.elapsed_time(stop))
            else:
                began = time.perf_counter()
                work()
                times.append((time.perf_counter() - began) * 1000)
        return float(statistics.median(times[warm_up:]))

    def renew(self) -> None:
        """Gives the residual and the gradient independent values, whose sum is standard normal."""
        self.draws += 1
        for target, start, size in ((self.residual, 0, 0.6), (self.gradient, 2048, 0.8)):
            torch.mul(self.noise[start + self.draws % 512 * 4 :][: self.elements], size, out=target)

    def send(self, indices: torch.Tensor) -> Message:
        values = self.residual[indices]
        self.residual.index_fill_(0, indices, 0)
        return indices, values

    def top_k(self, density: float) -> Message:
        self.residual += self.gradient
        count = max(1, round(density * self.elements))
        return self.send(torch.topk(self.residual.abs(), count, sorted=False).indices)

    def mask(self, density: float) -> Message:
        self.residual += self.gradient
        threshold = statistics.NormalDist().inv_cdf(1 - density / 2)
        return self.send((self.residual.abs() >= threshold).nonzero().squeeze(1))

    def encode_row(self, codec: str, encode: Callable[[float], Message], density: float) -> Row:
        """The message must hold what left the residual, which is about the right number of the largest."""
        floor_ms = self.median_ms(lambda: self.residual.add_(self.gradient))
        ms = self.median_ms(lambda: encode(density), self.renew)
        self.renew()
        expected = self.residual + self.gradient
        indices, values = encode(density)
        wanted = density * self.elements
        enough = abs(len(indices) - wanted) <= 6 * wanted**0.5 + 1
        largest = bool((values.abs() >= self.residual.abs().max()).all())
        self.residual[indices] += values
        verified = enough and largest and torch.equal(self.residual, expected)
        return self.row(codec, 1, ms, floor_ms, verified, len(indices))

    def decode_row(self, density: float) -> Row:
        messages = []
        expected = torch.zeros_like(self.residual)
        for _ in range(RANKS):
            self.renew()
            sums = self.residual + self.gradient
            messages.append(self.mask(density))
            expected += sums - self.residual
        result = self.residual

        def decode() -> None:
            result.zero_()
            for indices, values in messages:
                result.index_add_(0, indices, values)

        floor_ms = self.median_ms(lambda: result.fill_(torch.nan))
        ms = self.median_ms(decode)
        return self.row("index_add_", RANKS, ms, floor_ms, torch.equal(result, expected), len(messages[0][0]))

    def row(self, codec: str, messages: int, ms: float, floor_ms: float, verified: bool, entries: int) -> Row:
        density = entries / self.elements
        return {
            "codec": codec,
            "op": "encode" if messages == 1 else "decode",
            "elements": self.elements,
            "bits": ENTRY_BITS * density,
            "messages": messages,
            "ms": ms,
            "floor_ms": floor_ms,
            "verified": verified,
            "data": "gaussian",
            "dtype": "float32",
            "layout": "flat",
            "ratio": ms / floor_ms,
            "gb_per_s": (12 if messages == 1 else 4) * self.elements / ms / 1e6,
            "used_bits": ENTRY_BITS * density,
            "entropy_bits": None,
            "density": density,
            "slot_fill": None,
            "deferred": None,
        }


def add_torch_rows(document: Document, elements: int) -> None:
    """Measures on the kind of device that the document's rows come from."""
    if document["device"] == "cpu":
        torch.set_num_threads(document["threads"])
    elif not torch.cuda.is_available() or torch.cuda.get_device_name() != document["device_name"]:
        raise ValueError(f"the rows are from {document['device_name']}, which PyTorch does not have here")
    torch.manual_seed(1)
    sparsifiers = Sparsifiers(document["device"], elements)
    rows = []
    for density in DENSITIES:
        rows.append(sparsifiers.encode_row("torch.topk", sparsifiers.top_k, density))
        rows.append(sparsifiers.encode_row("torch.nonzero", sparsifiers.mask, density))
        rows.append(sparsifiers.decode_row(density))
    document["rows"] += rows
    document["torch"] = str(torch.__version__)
