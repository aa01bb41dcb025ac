"""A recipe is a model, its data, and the hyperparameters that a user of dense training would take."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from .inputs import Inputs
from .model import Examples, Model, Weights, digest_of
from .optimizers import Settings


@dataclass(frozen=True)
class Task:
    """A task serves many runs. They start from the `pretrained` tensors, and draw the others."""

    model: Model
    examples: Examples
    pretrained: Weights = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    load: Callable[[Inputs], Task]
    settings: Settings
    rates: tuple[float, ...]  # These are peak learning rates, and each has a run.
    steps: int
    batch: int  # The workers share this many examples in a step.
    ranks: tuple[int, ...] = (2,)  # The suite runs these counts, unless it is told others.
    held_out: int | None = None  # At most this many examples are scored, evenly spaced.
    fine_tune: bool = False
    at_once: int | None = None  # A larger batch takes several passes of about this many examples.


def sequences(train: Tensor, held_out: Tensor, context: int, inputs: Inputs) -> Examples:
    """Cuts texts into examples. Those for training start at every token; held-out ones follow each other."""
    if min(len(train), len(held_out)) <= context:
        raise ValueError(f"the text is too short for a sequence of {context} tokens")
    digest = digest_of(train, held_out)
    train, held_out = (part.to(inputs.device).long() for part in (train, held_out))
    return Examples(train.unfold(0, context + 1, 1), held_out.unfold(0, context + 1, context), digest)
