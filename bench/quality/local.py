"""Local steps: each worker runs AdamW on weights of its own, and a round shares what that has changed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .methods import Method, Shared
from .model import Model
from .optimizers import AdamW, clip_factors
from .recipe import Recipe, Task
from .runs import Run
from .training import Trainer


@dataclass(frozen=True)
class Rounds:
    """The outer optimizer is SGD with Nesterov momentum.

    Without a `decay`, each worker's weights keep what its message left out. With one, the workers restart
    from the shared weights, as in DiLoCo, and their residuals keep that share of themselves.
    """

    every: int  # The steps in a round.
    rate: float = 1.0
    momentum: float = 0.0
    decay: float | None = None  # Under 1, changes are rounded toward zero, as in SparseLoCo.
    delay: int = 0  # A round's result arrives so many steps late, but before the next round.


class LocalAdamW(AdamW):
    """`weights` has a row for each worker. Each clips its own gradient."""

    def _allocate(self) -> None:
        self.factor = None
        self.weights = self._parameters.repeat(len(self._rows), 1)
        self._adopt([self.weights], [self._rows])

    def prepare(self) -> None:
        if self._settings.clip_norm:
            self._rows.mul_(clip_factors(self._rows, self._settings.clip_norm))
        self._update()

    def apply(self) -> None:
        pass


class SharedChanges(Shared):
    """Updates the `shared` weights and the `local` ones itself. The last of the run's steps ends a round."""

    def __init__(
        self, rows: Tensor, model: Model, run: Run, rounds: Rounds, shared: Tensor, local: Tensor
    ) -> None:
        assert run.bits is not None
        options = {} if rounds.decay in (None, 1) else {"rounding": "toward-zero", "decay": rounds.decay}
        super().__init__(rows, model, run.bits, exchange=run.exchange, pack_residuals=False, **options)
        self._rounds, self._shared, self._local = rounds, shared, local
        self._velocity = torch.zeros_like(shared)
        self._steps, self._left = run.steps, run.steps
        self._corrections = torch.zeros_like(local)

    def _kept(self) -> Tensor:
        """Overwrites the rows with what the workers' weights keep of their residuals."""
        if self._rounds.decay is not None:
            return self._rows.zero_()
        self._finish_rows()
        self.copy_residuals()
        return self._rows

    def _finish_rows(self) -> None:
        """The ranks use the rows on streams of their own."""
        if self._rows.is_cuda:
            torch.cuda.synchronize()

    def exchange(self) -> None:
        self._left -= 1
        rounds = self._rounds
        if self._left % rounds.every == 0:
            self._kept().neg_().add_(self._shared).sub_(self._local)
            self._finish_rows()
            super().exchange()
            self._velocity.mul_(rounds.momentum).add_(self._rows[0])
            self._shared.sub_(self._rows[0].add_(self._velocity, alpha=rounds.momentum), alpha=rounds.rate)
            torch.sub(self._shared, self._local, out=self._corrections).sub_(self._kept())
        if (self._left + rounds.delay) % rounds.every == 0:
            self._local.add_(self._corrections)

    def bytes_per_step(self) -> float:
        return super().bytes_per_step() * len(range(0, self._steps, self._rounds.every)) / self._steps


class LocalTrainer(Trainer):
    """The recipe must use AdamW. The shared weights are the ones that are scored."""

    def __init__(self, run: Run, recipe: Recipe, task: Task, rounds: Rounds) -> None:
        self._rounds = rounds
        super().__init__(run, recipe, task)

    def _equip(self) -> tuple[LocalAdamW, Method, Tensor]:
        model = self._task.model
        optimizer = LocalAdamW(self._recipe.settings, model, self.parameters, self._rows, self._rate)
        method = SharedChanges(self._rows, model, self._run, self._rounds, self.parameters, optimizer.weights)
        return optimizer, method, optimizer.weights
