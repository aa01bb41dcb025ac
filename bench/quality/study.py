"""Names the runs, lists those that the docs report, and chooses the tuned learning rate."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from jsonl import Row

# Each method has a default amount: bits an element, or PowerSGD's rank.
METHODS = {
    "dense": None,
    "gather": 1,
    "sharded": 1,
    "updates": 0.125,
    "updates-sharded": 0.125,
    "topk": 1,
    "powersgd": 8,
}
NAME = re.compile(r"(gpt|cnn):(adamw|sgd):([a-z-]+)(?:@([^:]+))?:([^:]+):([0-9]{1,9})")
GOOD_LOSS_RATIO = 1.01
GOOD_ACCURACY_GAP = 0.005


@dataclass(frozen=True)
class Run:
    model: str
    optimizer: str
    method: str
    amount: float | None
    rate: float | None  # The rate is None until dense's sweep has chosen it.
    seed: int

    def __str__(self) -> str:
        method = self.method if self.amount is None else f"{self.method}@{self.amount:g}"
        rate = "tuned" if self.rate is None else f"{self.rate:g}"
        return f"{self.model}:{self.optimizer}:{method}:{rate}:{self.seed}"

    @property
    def task(self) -> tuple[str, str]:
        return self.model, self.optimizer

    @property
    def is_in_sweep(self) -> bool:
        """Only the runs of the sweep decide the tuned rate."""
        return self.method == "dense" and self.seed == 0 and self.rate is not None


def positive(text: str, name: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError(f"'{text}' in '{name}' is not a number above zero")


def parse(name: str) -> Run:
    if not (match := NAME.fullmatch(name)):
        raise ValueError(f"'{name}' is not MODEL:OPTIMIZER:METHOD:RATE:SEED, like gpt:adamw:gather@1:2e-3:0")
    model, optimizer, method, given, rate, seed = match.groups()
    if method not in METHODS:
        raise ValueError(f"the method in '{name}' is none of {', '.join(METHODS)}")
    if method == "dense" and given:
        raise ValueError(f"dense takes no amount, but '{name}' has one")
    if method.startswith("updates") and optimizer != "adamw":
        raise ValueError(f"update sharing needs adamw, which '{name}' does not have")
    amount = positive(given, name) if given else METHODS[method]
    if method == "powersgd" and amount and amount % 1:
        raise ValueError(f"PowerSGD's rank in '{name}' is not a whole number")
    return Run(model, optimizer, method, amount, None if rate == "tuned" else positive(rate, name), int(seed))


def expand(pattern: str) -> list[Run]:
    """Returns every combination of a name's comma-separated values. The last field varies slowest."""
    names: list[list[str]] = [[]]
    for field in pattern.split(":"):
        names = [[*name, value] for value in field.split(",") for name in names]
    return [parse(":".join(name)) for name in names]


# The most important runs come first, in case time runs out.
STUDY = (
    "gpt:adamw:dense:2e-3,1e-3,4e-3:0",
    "gpt:adamw:gather,sharded,dense:tuned:0,1,2",
    "gpt:adamw:updates,updates-sharded:4e-3:0",
    "cnn:sgd:dense:0.025,0.05,0.1,0.2,0.4:0",
    "cnn:sgd:dense,gather,sharded:tuned:0,1,2",
    "gpt:adamw:gather,sharded:1e-3,4e-3:0",
    "gpt:adamw:gather@0.5,gather@0.25,powersgd,topk:tuned:0",
    "cnn:sgd:gather@0.5,gather@0.25,powersgd,topk:tuned:0",
    "cnn:adamw:dense:1e-3,3e-3,1e-2,3e-2:0",
    "cnn:adamw:dense,gather,sharded:tuned:0,1,2",
    "gpt:sgd:dense:0.1,0.3,1:0",
    "gpt:sgd:sharded,dense:tuned:0,1,2",
    "cnn:sgd:gather,sharded:0.1,0.4:0",
    "gpt:sgd:gather:tuned:0,1,2",
)


def mean_of(rows: Iterable[Row], key: str) -> float:
    """The mean is NaN if a run diverged, which the file records as null."""
    return fmean(math.nan if row[key] is None else row[key] for row in rows)


def good_rates(rows: Iterable[Row], task: tuple[str, str]) -> dict[float, float]:
    """Maps the rates at which dense is near its best, in rising order, to its loss or error rate."""
    sweep = {
        run.rate or 0: row for row in rows if (run := parse(row["run"])).task == task and run.is_in_sweep
    }
    finite = sorted(rate for rate, row in sweep.items() if row["loss"] is not None)
    if not finite:
        return {}
    if task[0] == "cnn":
        errors = {rate: 1 - sweep[rate]["accuracy"] for rate in finite}
        limit = min(errors.values()) + GOOD_ACCURACY_GAP
    else:
        errors = {rate: sweep[rate]["loss"] for rate in finite}
        limit = min(errors.values()) * GOOD_LOSS_RATIO
    return {rate: error for rate, error in errors.items() if error <= limit}


def tuned_rate(rows: Iterable[Row], task: tuple[str, str]) -> float | None:
    """Returns the middle of the good rates, or of two in the middle the one that is better for dense."""
    good = good_rates(rows, task)
    middle = list(good)[(len(good) - 1) // 2 : len(good) // 2 + 1]
    return min(middle, key=good.__getitem__, default=None)
