"""Trains one run. All that changes from step to step lives on the device, so CUDA graphs can replay it.

In-process ranks wait for each other on the host. So a step is two graphs, with the exchange between them.
"""

import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from jsonl import Row

from .baselines import PowerSgd, TopK
from .methods import Dense, Method, Shared
from .model import Examples, Model
from .optimizers import AdamW, MomentumSgd, Optimizer, SharedUpdates
from .study import Run

WORKERS = 8
WARM_UP_SHARE = 1 / 30  # That is 100 steps of 3,000.
DECAY_SHARE = 0.4
UPDATE_DECAY = 0.99
STEPS_BEFORE_CAPTURE = 3
CURVE_POINTS = 30
CURVE_EXAMPLES = 256


@dataclass(frozen=True)
class Recipe:
    model: Model
    steps: int
    batch: int  # Each worker takes this many examples in a step.


def schedule_of(steps: int) -> Tensor:
    """Returns each step's share of the peak learning rate: a linear rise, a plateau and a linear fall."""
    step = torch.arange(steps, dtype=torch.float32)
    rise = (step + 1) / (WARM_UP_SHARE * steps)
    fall = (steps - step) / (DECAY_SHARE * steps)
    return torch.minimum(rise, fall).clamp(max=1)


def make_method(run: Run, rows: Tensor, model: Model) -> Method:
    if run.amount is None:
        return Dense(rows)
    if run.method == "powersgd":
        return PowerSgd(rows, model, int(run.amount))
    if run.method == "topk":
        return TopK(rows, run.amount)
    if run.method.startswith("updates"):
        exchange = "sharded" if run.method == "updates-sharded" else "gather"
        return Shared(rows, model, run.amount, exchange=exchange, rounding="toward-zero", decay=UPDATE_DECAY)
    return Shared(rows, model, run.amount, exchange=run.method)


def optimizer_of(run: Run) -> type[Optimizer]:
    if run.method.startswith("updates"):
        return SharedUpdates
    return AdamW if run.optimizer == "adamw" else MomentumSgd


class Trainer:
    """The seed alone decides the first weights and the batches, so methods are compared on equal terms."""

    def __init__(self, run: Run, recipe: Recipe, examples: Examples) -> None:
        self.run, self.recipe, self.steps_done = run, recipe, 0
        self._examples = examples
        device = examples.train.device
        generator = torch.Generator().manual_seed(run.seed)
        self.parameters = recipe.model.initial_parameters(generator).to(device)
        shape = (recipe.steps, WORKERS, recipe.batch)
        self._picks = torch.randint(len(examples.train), shape, generator=generator).to(device)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._rates = (run.rate * schedule_of(recipe.steps)).to(device)
        self._rate = torch.zeros((), device=device)
        self._rows = torch.zeros(WORKERS, recipe.model.size(), device=device)
        self._optimizer = optimizer_of(run)(self.parameters, self._rows, self._rate)

        stride = max(len(examples.held_out) // CURVE_EXAMPLES, 1)
        self._sample = examples.held_out[::stride][:CURVE_EXAMPLES]
        self._curve_steps = {recipe.steps * (point + 1) // CURVE_POINTS for point in range(CURVE_POINTS)}
        self._curve: dict[int, Tensor] = {}

        self._before: Callable[[], None] = self._compute_rows
        self._after: Callable[[], None] = self._optimizer.apply
        self._computed = torch.cuda.Event() if self._rows.is_cuda else None
        self._method = make_method(run, self._rows, recipe.model)

    def _compute_rows(self) -> None:
        # Indexing with a scalar tensor would read it on the host; index_select does not.
        batch = self._examples.train[self._picks.index_select(0, self._step)[0]]
        self._rate.copy_(self._rates.index_select(0, self._step)[0])
        self._step += 1
        self.recipe.model.backward(self.parameters, batch, self._rows)
        self._optimizer.prepare()
        self._method.prepare()

    def begin_step(self) -> None:
        """Queues the backward pass on the current stream."""
        self._before()
        if self._computed is not None:
            self._computed.record()

    def end_step(self) -> None:
        """Waits for the backward pass, averages, and queues the rest."""
        if self._computed is not None:
            self._computed.synchronize()
        self._method.exchange()
        self._after()
        self.steps_done += 1
        if self.steps_done in self._curve_steps:
            self._curve[self.steps_done] = self.recipe.model.score(self.parameters, self._sample)

    def capture(self) -> None:
        """Takes a few real steps to load and allocate, and then records the two graphs."""
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            for _ in range(STEPS_BEFORE_CAPTURE):
                self.begin_step()
                self.end_step()
        gc.collect()  # An earlier run's graph must not be destroyed during a capture.
        self._before, self._after = (record(work, stream) for work in (self._before, self._after))

    def result(self) -> Row:
        loss, accuracy = self.recipe.model.score(self.parameters, self._examples.held_out).tolist()
        curve = [[step, round(float(score[0]), 4)] for step, score in self._curve.items()]
        return {"loss": loss, "accuracy": accuracy, **self._method.stats(), "curve": curve}

    def close(self) -> None:
        self._method.close()


def record(work: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    replay: Callable[[], None] = graph.replay
    return replay
