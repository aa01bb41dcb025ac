"""Makes tables from train_quality.py's rows."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, pairwise

from jsonl import Row
from quality.study import METHODS, good_rates, mean_of, parse, tuned_rate

from .markdown import figure, table

TASKS = {
    ("gpt", "adamw"): "GPT, AdamW",
    ("gpt", "sgd"): "GPT, SGD",
    ("cnn", "sgd"): "CNN, SGD",
    ("cnn", "adamw"): "CNN, AdamW",
}
MAIN_TASK = ("gpt", "adamw")
LABELS = {
    "dense": "dense",
    "gather": "gather",
    "sharded": "sharded",
    "updates": "update sharing, gather",
    "updates-sharded": "update sharing, sharded",
    "topk": "top-k",
    "powersgd": "PowerSGD",
}
DEFAULTS = (("dense", None), ("gather", 1), ("sharded", 1))
LINKS_GBIT = (1, 10, 25)
MARGINS = (0.015, 0.06)


@dataclass(frozen=True)
class Series:
    """A series holds runs that differ only in their seed, and dense's runs at the tuned rate."""

    method: str
    amount: float | None
    rate: float | None
    by_seed: dict[int, Row]
    dense: dict[int, Row]

    @property
    def seeds(self) -> list[int]:
        """Only the seeds that dense also ran can be compared."""
        return sorted(self.by_seed.keys() & self.dense.keys())

    @property
    def label(self) -> str:
        return LABELS[self.method] + (f", rank {self.amount:g}" if self.method == "powersgd" else "")

    def mean(self, key: str) -> float:
        return mean_of((self.by_seed[seed] for seed in self.seeds), key)

    def gap(self, key: str) -> float:
        """Returns the difference from dense, which is relative for the loss and absolute for accuracy."""
        dense = mean_of((self.dense[seed] for seed in self.seeds), key)
        return self.mean(key) / dense - 1 if key == "loss" else self.mean(key) - dense

    def sent_bits(self) -> float:
        """Returns the bits that one worker sends for each element in one step."""
        return float(8 * self.mean("bytes_per_step") / self.by_seed[self.seeds[0]]["setup"]["parameters"])


def key_of(task: tuple[str, str]) -> str:
    return "accuracy" if task[0] == "cnn" else "loss"


def series_of(rows: list[Row], task: tuple[str, str]) -> list[Series]:
    """Returns the series at dense's tuned rate, and those of update sharing, which has rates of its own."""
    tuned = tuned_rate(rows, task)
    groups: dict[tuple[str, float | None, float | None], dict[int, Row]] = defaultdict(dict)
    for row in rows:
        run = parse(row["run"])
        if run.task == task and (run.rate == tuned or run.method.startswith("updates")):
            groups[run.method, run.amount, run.rate][run.seed] = row
    dense = groups.get(("dense", None, tuned), {})
    found = [Series(*key, by_seed, dense) for key, by_seed in groups.items()]
    found.sort(key=lambda each: (list(METHODS).index(each.method), -(each.amount or 0), each.rate))
    return [each for each in found if each.seeds]


def at_best_rates(rows: list[Row], task: tuple[str, str]) -> list[Series]:
    """Picks a series for each method and amount, by the most seeds and then by the lowest loss."""
    groups = groupby(series_of(rows, task), key=lambda each: (each.method, each.amount))
    return [max(group, key=lambda each: (len(each.seeds), -each.gap("loss"))) for _, group in groups]


def sweep_of(rows: list[Row], task: tuple[str, str]) -> dict[str, dict[float, float]]:
    """Returns the results of seed 0 by learning rate, for dense and for the default budget."""
    sweep: dict[str, dict[float, float]] = {method: {} for method, _ in DEFAULTS}
    for row in rows:
        run = parse(row["run"])
        if run.task == task and run.seed == 0 and run.rate and (run.method, run.amount) in DEFAULTS:
            sweep[run.method][run.rate] = mean_of([row], key_of(task))
    return sweep


def budget_table(rows: list[Row], model: str) -> str:
    key = key_of((model, ""))
    gap_form = "{:+.1%}" if key == "loss" else "{:+.4f}"
    lines = []
    for task in (task for task in TASKS if task[0] == model):
        for each in series_of(rows, task):
            by_seed = ", ".join(figure(mean_of([each.by_seed[seed]], key), "{:.4f}") for seed in each.seeds)
            gap = None if each.method == "dense" else each.gap(key)
            bits = [f"{each.mean('bits'):.3g}", f"{each.sent_bits():.3g}"]
            lines.append([TASKS[task], each.label, *bits, f"{each.rate:g}", by_seed, figure(gap, gap_form)])
    heading = ["", "Method", "Bits in a message", "Bits sent", "Learning rate"]
    return table([*heading, f"{key.title()} by seed", "From dense"], lines)


def sweep_table(rows: list[Row]) -> str:
    lines = []
    for task, name in TASKS.items():
        sweep, good, tuned = sweep_of(rows, task), good_rates(rows, task), tuned_rate(rows, task)
        for rate in sorted(set().union(*sweep.values())):
            note = "tuned" if rate == tuned else "good" if rate in good else ""
            cells = [figure(by_rate.get(rate), "{:.4f}") for by_rate in sweep.values()]
            lines.append([f"{name}: {key_of(task)}", f"{rate:g}", note, *cells])
    return table(["", "Learning rate", "For dense", *(method for method, _ in DEFAULTS)], lines)


def mean_curve(runs: list[Row]) -> list[tuple[int, float]]:
    at_each_step = zip(*(run["curve"] for run in runs), strict=True)
    return [
        (points[0][0], mean_of(({"loss": loss} for _, loss in points), "loss")) for points in at_each_step
    ]


def steps_to(curve: list[tuple[int, float]], goal: float) -> float | None:
    """Interpolates the step at which the loss first falls to the goal."""
    if curve[0][1] <= goal:
        return curve[0][0]
    for (step, loss), (next_step, next_loss) in pairwise(curve):
        if next_loss <= goal:
            return step + (next_step - step) * (loss - goal) / (loss - next_loss)
    return None


def time_table(rows: list[Row], compute_seconds: float) -> str:
    lines = []
    for margin in MARGINS:
        for each in at_best_rates(rows, MAIN_TASK):
            goal = (1 + margin) * mean_curve([each.dense[seed] for seed in each.seeds])[-1][1]
            steps = steps_to(mean_curve([each.by_seed[seed] for seed in each.seeds]), goal)
            cells = ["not reached", *[""] * len(LINKS_GBIT)]
            if steps is not None:
                bits = 8 * each.mean("bytes_per_step")
                seconds = [steps * (compute_seconds + bits / (1e9 * gbit)) for gbit in LINKS_GBIT]
                cells = [f"{steps:,.0f}", *(f"{value:,.1f} s" for value in seconds)]
            lines.append([f"{margin:.1%}", each.label, f"{each.mean('bits'):.3g}", *cells])
    return table(["Within", "Method", "Bits", "Steps", *(f"{gbit} Gbit/s" for gbit in LINKS_GBIT)], lines)
