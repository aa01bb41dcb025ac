"""Trains one run. All that changes from step to step lives on the device, so CUDA graphs can replay it.

In-process ranks wait for each other on the host. So a step is two graphs, with the exchange between them.
"""

import gc
import math
import time
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from jsonl import Row

from .baselines import PowerSgd, TopK
from .methods import Dense, Method, Shared
from .model import Model
from .optimizers import OPTIMIZERS, Optimizer, SharedUpdates, norms
from .recipe import Recipe, Task
from .runs import Run

POWERSGD_RANK = 8
UPDATE_DECAY = 0.99
UPDATE_RATE_FACTOR = 2  # Update sharing has no momentum, and needs a higher rate than dense.
STEPS_BEFORE_CAPTURE = 3
STEPS_BEFORE_FORECAST = 20


def make_method(run: Run, rows: Tensor, model: Model) -> Method:
    if run.bits is None:
        return PowerSgd(rows, model, POWERSGD_RANK) if run.method == "powersgd" else Dense(rows)
    if run.method == "topk":
        return TopK(rows, run.bits)
    options = {"rounding": "toward-zero", "decay": UPDATE_DECAY} if run.method == "updates" else {}
    return Shared(rows, model, run.bits, exchange=run.exchange, shaping=run.method == "gradwire", **options)


class Trainer:
    """The seed alone decides the first weights and the batches, so methods are compared on equal terms."""

    def __init__(self, run: Run, recipe: Recipe, task: Task) -> None:
        self.steps_done = 0
        self._run, self._recipe, self._task = run, recipe, task
        device = task.examples.train.device
        generator = torch.Generator().manual_seed(run.seed)
        self.parameters = task.model.initial_parameters(generator, task.pretrained, device)
        picks = torch.randint(len(task.examples.train), (run.steps, recipe.batch), generator=generator)
        self._picks = picks.view(run.steps, run.ranks, -1).to(device)
        self._passes = math.ceil(recipe.batch / (recipe.at_once or recipe.batch))
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        peak = run.rate * (UPDATE_RATE_FACTOR if run.method == "updates" else 1)
        self._rates = (peak * recipe.settings.schedule(run.steps)).to(device)
        self._rate = torch.zeros((), device=device)
        self._true_norm = torch.ones(1, device=device)
        self._norm_ratios = torch.ones(run.steps, device=device)
        self._rows = torch.zeros(run.ranks, task.model.size(), device=device)

        self._before: Callable[[], None] = self._compute_rows
        self._after: Callable[[], None] = self._apply_mean
        self._computed = torch.cuda.Event() if self._rows.is_cuda and run.bits is not None else None
        self._optimizer, self._method, self._weights = self._equip()

    def _equip(self) -> tuple[Optimizer, Method, Tensor]:
        """The third result holds the weights at which the workers compute."""
        settings, model = self._recipe.settings, self._task.model
        kind = SharedUpdates if self._run.method == "updates" else OPTIMIZERS[settings.optimizer]
        optimizer = kind(settings, model, self.parameters, self._rows, self._rate)
        return optimizer, make_method(self._run, self._rows, model), self.parameters

    def _compute_rows(self) -> None:
        # Indexing with a scalar tensor would read it on the host; index_select does not.
        batch = self._task.examples.train[self._picks.index_select(0, self._step)[0]]
        self._rate.copy_(self._rates.index_select(0, self._step)[0])
        self._task.model.backward(self._weights, batch, self._rows, self._passes)
        self._optimizer.prepare()
        if self._run.ranks > 1:
            self._true_norm.copy_(norms(self._rows.mean(0)))
            self._method.prepare()

    def _apply_mean(self) -> None:
        if self._run.ranks > 1:
            self._norm_ratios.index_copy_(0, self._step, norms(self._rows[0]) / self._true_norm)
        self._optimizer.apply()
        self._step += 1

    def step(self) -> None:
        self._before()
        if self._computed is not None:
            self._computed.record()
            self._computed.synchronize()
        self._method.exchange()
        self._after()
        if self.steps_done == 0 and self._optimizer.factor is not None:
            self._method.applied(self._optimizer.factor)
        self.steps_done += 1

    def capture(self) -> None:
        """Takes a few real steps to load and allocate, and then records the two graphs."""
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(STEPS_BEFORE_CAPTURE):
                self.step()
        gc.collect()  # An earlier run's graph must not be destroyed during a capture.
        self._before, self._after = (record(work, stream) for work in (self._before, self._after))

    def score(self) -> dict[str, float]:
        examples = self._task.examples.held_out
        if self._recipe.held_out is not None:
            examples = examples[:: math.ceil(len(examples) / self._recipe.held_out)]
        return self._task.model.score(self.parameters, examples, math.ceil(self._recipe.batch / self._passes))

    def exchange_figures(self) -> Row:
        """Returns a rank's bits for an element in a step, and the median of the result's relative norm."""
        bits_sent = 8 * self._method.bytes_per_step() / self._task.model.size()
        return {"bits_sent": bits_sent, "norm_ratio": float(self._norm_ratios.cpu().median())}

    def close(self) -> None:
        self._method.close()


def record(work: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    replay: Callable[[], None] = graph.replay
    return replay


def train(
    run: Run,
    recipe: Recipe,
    task: Task,
    graphs: bool = False,
    deadline: float = math.inf,
    make: Callable[[Run, Recipe, Task], Trainer] = Trainer,
) -> Row | None:
    """Returns the run's figures, or None as soon as it is clear that it cannot end by the deadline."""
    with closing(make(run, recipe, task)) as trainer:
        start_loss = trainer.score()["loss"]
        if graphs and task.model.capturable and run.steps > STEPS_BEFORE_CAPTURE:
            trainer.capture()
        began, left = time.monotonic(), run.steps - trainer.steps_done
        for done in range(left):
            now = time.monotonic()
            end = began + (now - began) * left / done if done >= STEPS_BEFORE_FORECAST else now
            if end > deadline:
                return None
            trainer.step()
        figures = {"start_loss": start_loss, **trainer.score()}
        return figures if run.method == "dense" else figures | trainer.exchange_figures()
