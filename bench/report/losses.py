"""Makes the table of recipes.py's rows."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from jsonl import Row
from quality.runs import Run, by_run

from .markdown import figure, table

HEADING = ["Recipe", "Rate", "Steps", "Ranks", "Method", "Seeds"]
HEADING += ["Dense loss", "Loss", "Against dense", "Norm over true", "Bits sent"]


def mean_of(rows: list[Row], key: str) -> float:
    """The mean is NaN if a run diverged, which the file records as null."""
    return fmean(math.nan if row[key] is None else row[key] for row in rows)


def against_dense(rows: list[Row], dense: list[Row]) -> str:
    """A fine-tune starts near its final loss, so it is judged by its share of what dense gains."""
    start, loss, goal = mean_of(dense, "start_loss"), mean_of(rows, "loss"), mean_of(dense, "loss")
    if not dense[0]["fine_tune"]:
        return figure(loss / goal - 1, "{:+.1%}")
    if goal >= start:
        return "dense gains nothing"
    return figure((start - loss) / (start - goal), "{:.1%} of the gain")


def line(run: Run, rows: list[Row], dense: list[Row]) -> list[str]:
    cells = [run.recipe, f"{run.rate:.3g}", f"{run.steps:,}", "" if run.ranks == 1 else str(run.ranks)]
    cells += [run.label(), str(len(rows)), figure(mean_of(dense, "loss"), "{:.4f}")]
    if run.method == "dense":
        return cells + [""] * (len(HEADING) - len(cells))
    cells += [figure(mean_of(rows, "loss"), "{:.4f}"), against_dense(rows, dense)]
    return [*cells, *(figure(mean_of(rows, key), "{:.2f}") for key in ("norm_ratio", "bits_sent"))]


def recipes_table(rows: list[Row]) -> str:
    """A line is the mean over the seeds that dense also ran. Dense has a line only where it is alone."""
    done = by_run(rows)
    series = defaultdict(list)
    for run in done:
        if run.dense() in done:
            series[replace(run, seed=0)].append(run)
    compared = {run.dense() for run in series if run.method != "dense"}
    recipes = list(dict.fromkeys(run.recipe for run in series))
    lines = [
        line(first, [done[run] for run in series[first]], [done[run.dense()] for run in series[first]])
        for first in sorted(series, key=lambda run: (recipes.index(run.recipe), run.rate, run.ranks))
        if first not in compared
    ]
    return table(HEADING, lines)
