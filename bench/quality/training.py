"""One training run. All that changes from step to step lives on the device, so a step is one CUDA graph."""

import gc
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from exchanges import Exchange
from model import Gpt

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
CLIP_NORM = 1.0
WARM_UP_SHARE = 1 / 30  # 100 steps of 3,000.
DECAY_SHARE = 0.4
STEPS_BEFORE_CAPTURE = 3
PROGRESS_LINES = 10
HELD_OUT_BATCH = 64


@dataclass(frozen=True)
class Recipe:
    steps: int = 3000
    workers: int = 8
    sequences: int = 8  # For each worker, in each step.
    learning_rate: float = 2e-3
    seed: int = 0

    def learning_rates(self) -> Tensor:
        """A linear rise, a plateau and a linear fall."""
        step = torch.arange(self.steps, dtype=torch.float32)
        rise = (step + 1) / (WARM_UP_SHARE * self.steps)
        fall = (self.steps - step) / (DECAY_SHARE * self.steps)
        return self.learning_rate * torch.minimum(rise, fall).clamp(max=1)


class Trainer:
    """The seed alone decides the first weights and the batches, so exchanges are compared on equal terms."""

    def __init__(self, model: Gpt, recipe: Recipe, tokens: Tensor, exchange: Exchange) -> None:
        device = tokens.device
        generator = torch.Generator().manual_seed(recipe.seed)
        self.parameters = model.initial_parameters(generator).to(device)
        self.parameters.grad = torch.zeros_like(self.parameters)
        self.losses = torch.zeros(recipe.steps, device=device)
        self.norms = torch.zeros(recipe.steps, device=device)  # Of the averaged gradient, before clipping.

        self._model, self._tokens, self._exchange = model, tokens, exchange
        self._gradients = torch.zeros(recipe.workers, model.size(), device=device)
        shape = (recipe.steps, recipe.workers, recipe.sequences, 1)
        self._starts = torch.randint(len(tokens) - model.context, shape, generator=generator).to(device)
        self._window = torch.arange(model.context + 1, device=device)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._rates = recipe.learning_rates().to(device)
        self._rate = torch.zeros((), device=device)
        self._optimizer = torch.optim.AdamW(
            [self.parameters],
            self._rate,
            BETAS,
            weight_decay=WEIGHT_DECAY,
            fused=True,
            capturable=tokens.is_cuda,
        )

    def step(self) -> None:
        # Indexing with a scalar tensor would read it on the host; index_select does not.
        batch = self._tokens[self._starts.index_select(0, self._step)[0] + self._window]
        self._rate.copy_(self._rates.index_select(0, self._step)[0])
        loss = self._model.backward(self.parameters, batch, self._gradients)
        self._exchange.average(self._gradients, self.parameters.grad)
        norm = torch.nn.utils.clip_grad_norm_([self.parameters], CLIP_NORM)
        self._optimizer.step()
        self.losses.index_copy_(0, self._step, loss.view(1))
        self.norms.index_copy_(0, self._step, norm.view(1))
        self._step += 1

    def run(self, graph: bool, label: str) -> None:
        steps = len(self.losses)
        step, done = self.step, 0
        if graph and self.parameters.is_cuda and steps > STEPS_BEFORE_CAPTURE:
            step, done = capture(self.step), STEPS_BEFORE_CAPTURE
        while done < steps:
            first, began = done, time.perf_counter()
            done = min(steps, first + max(1, steps // PROGRESS_LINES))
            for _ in range(first, done):
                step()
            loss, norm = self.losses[first:done].mean().item(), self.norms[first:done].mean().item()
            milliseconds = 1e3 * (time.perf_counter() - began) / (done - first)
            figures = f"loss {loss:.4f}, gradient norm {norm:.3f}, {milliseconds:.1f} ms a step"
            print(f"{label}: step {done}/{steps}, {figures}", file=sys.stderr, flush=True)


def capture(step: Callable[[], None]) -> Callable[[], None]:
    """Takes STEPS_BEFORE_CAPTURE real steps to load and allocate, then records one without running it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        for _ in range(STEPS_BEFORE_CAPTURE):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    gc.collect()  # An earlier run's graph must not be destroyed during this capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    replay: Callable[[], None] = graph.replay
    return replay


def held_out_loss(model: Gpt, parameters: Tensor, tokens: Tensor) -> float:
    """The mean over all whole sequences, in nats a token."""
    weights = model.split(parameters.unsqueeze(0))
    sequences = tokens.unfold(0, model.context + 1, model.context)
    sums = [model.losses(weights, part.unsqueeze(0)) * len(part) for part in sequences.split(HELD_OUT_BATCH)]
    return float(torch.cat(sums).sum() / len(sequences))
