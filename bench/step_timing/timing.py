"""Times the steps of one rank under DDP."""

import gc
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch

from .gpt2 import Gpt2
from .hooks import install

SEQUENCES = 8
TIMED_SECONDS = 1.5
MOST_TIMED_STEPS = 12
SLOW_STEP_SECONDS = 1
STEPS_TO_SETTLE = 4  # So many dense steps drain the residuals.


class Rank:
    """Every method is collective."""

    shards = 1  # The ranks of one replica, which follow each other.
    least_timed_steps = 1
    # The first reviews of the budget come close together, and their wait for the GPU shows in a quick step.
    steps_of_first_reviews = 15

    def __init__(self, device: torch.device, sizes: dict[str, int], bits: float, interface: str) -> None:
        self._device, self._sizes, self._bits = device, sizes, bits
        self._sent_bytes = Path(f"/sys/class/net/{interface}/statistics/tx_bytes")
        self._handle: gradwire.torch.Handle | None = None
        self._on_gpu = device.type == "cuda"

    def gather(self, values: list[int]) -> torch.Tensor:
        """Returns a row of values for each rank, once all ranks have finished their work."""
        self._synchronize()
        own = torch.tensor(values, device=self._device)
        rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, own)
        return torch.stack(rows).cpu()

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def memory(self) -> tuple[float, float]:
        """Returns a rank's bytes of GPU memory, now and at the peak since the last call.

        What is outside PyTorch's allocator, as gradwire's is, shows only in the use of the whole GPU.
        """
        if not self._on_gpu or "NCCL_HOSTID" not in os.environ:  # The sums below are for one shared GPU.
            return math.nan, math.nan
        reserved = int(self.gather([torch.cuda.memory_reserved()]).sum())
        free, total = torch.cuda.mem_get_info()
        self.gather([0])
        outside = (total - free - reserved) / dist.get_world_size()
        now, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return outside + now, outside + peak

    def time_steps(self, step: Callable[[], None], count: int) -> tuple[float, float]:
        """Returns a step's seconds on the slowest rank, and the bytes that this host sent in a step."""
        self.gather([0])
        sent, began = int(self._sent_bytes.read_text()), time.perf_counter_ns()
        for _ in range(count):
            step()
        self._synchronize()
        nanoseconds = int(self.gather([time.perf_counter_ns() - began]).max())
        return 1e-9 * nanoseconds / count, (int(self._sent_bytes.read_text()) - sent) / count

    def weights_of(self, model: torch.nn.Module) -> list[torch.Tensor]:
        return [each.detach() for each in model.parameters()]

    def replicas_are_equal(self, model: torch.nn.Module) -> bool:
        sums = self.gather([int(each.view(torch.int32).sum()) for each in self.weights_of(model)])
        replicas = sums.unflatten(0, (-1, self.shards))
        return bool((replicas == replicas[0]).all())

    def prepare(self, method: str) -> tuple[torch.nn.Module, Callable[[], None]]:
        """Returns a new model, and its training step."""
        torch.manual_seed(0)
        with self._device:
            model = wrapped = Gpt2(**self._sizes)
        if method != "none":
            # The seed has made the replicas equal, and a broadcast would take seconds on a slow link.
            wrapped = DistributedDataParallel(model, init_sync=False)
            self._handle = install(method, wrapped, self._bits)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        torch.manual_seed(1 + dist.get_rank())

        def step() -> None:
            shape = (SEQUENCES, len(model.positions) + 1)
            tokens = torch.randint(len(model.embedding), shape, device=self._device)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._on_gpu):
                loss = wrapped(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, step

    def warm_up(self) -> None:
        """Loads kernels and opens connections, so that no method is charged for their memory."""
        dist.all_reduce(torch.zeros(1 << 18, device=self._device))
        self.prepare("none")[1]()

    def wait_for_choice(self, step: Callable[[], None]) -> dict[str, Any]:
        """Steps until auto has chosen, and returns what it chose."""
        assert self._handle is not None
        steps, began = 0, time.perf_counter()
        while self._handle.budget().measuring:
            step()
            steps += 1
        budget, seconds = self._handle.budget(), time.perf_counter() - began
        for _ in range(STEPS_TO_SETTLE):
            step()
        return {
            "chosen": budget.bits,
            "reason": budget.reason,
            "trial_steps": steps,
            "trial_seconds": seconds,
        }

    def measure(self, method: str) -> dict[str, Any]:
        self._handle = None
        gc.collect()
        if self._on_gpu:  # Neither other ranks nor gradwire can use what PyTorch's cache holds.
            torch.cuda.empty_cache()
        before, _ = self.memory()
        model, step = self.prepare(method)
        step()
        _, first_peak = self.memory()
        choice = self.wait_for_choice(step) if method == "auto" else {}
        seconds, _ = self.time_steps(step, 1)  # DDP makes its buckets anew in this step.
        if method == "gradwire" and self.steps_of_first_reviews:
            self.time_steps(step, self.steps_of_first_reviews)
        if seconds < SLOW_STEP_SECONDS or method in ("gradwire", "powersgd"):
            step()
            seconds, _ = self.time_steps(step, 1)
        count = min(max(math.ceil(TIMED_SECONDS / seconds), self.least_timed_steps), MOST_TIMED_STEPS)
        seconds, sent = self.time_steps(step, count)
        steady, _ = self.memory()
        return {
            "milliseconds": 1e3 * seconds,
            "timed_steps": count,
            "bytes_per_step": sent,
            "steady_memory": steady - before,
            "first_step_peak_memory": first_peak - before,
            "replicas_equal": self.replicas_are_equal(model),
            "finite": all(bool(each.isfinite().all()) for each in self.weights_of(model)),
            "parameters": sum(each.numel() for each in model.parameters()),
            "ranks": dist.get_world_size(),
            "device": torch.cuda.get_device_name() if self._on_gpu else "cpu",
            "torch": torch.__version__,
            **choice,
        }
