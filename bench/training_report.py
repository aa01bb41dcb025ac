#!/usr/bin/env python3
"""Makes tables and charts from the files of step_time.py and recipes.py.

    bench/training_report.py
    bench/training_report.py --page docs/training.md

The first command prints the tables of the published results. The second fills the marked places of the pages,
and draws the charts that they show beside them, which needs matplotlib.
"""

import argparse
import sys
from pathlib import Path

import jsonl
from jsonl import Row
from report import losses, step_times
from report.markdown import fill, sections

RESULTS = Path(__file__).resolve().parent / "results"


def with_machines(text: str, rows: list[Row]) -> str:
    machines = sorted({f"{row['device']} with PyTorch {row['torch']}" for row in rows})
    return f"{text}\n\nMeasured on {' and '.join(machines)}." if rows else text


def with_peers(times: list[Row]) -> list[Row]:
    return [row for row in times if row["ranks"] > 1]


def make_parts(times: list[Row], runs: list[Row]) -> dict[str, str]:
    linked, alone = with_peers(times), [row for row in times if row["ranks"] == 1]
    return {
        "step time": with_machines(step_times.times_table(linked), linked),
        "alone": with_machines(step_times.alone_table(alone), alone),
        "memory": step_times.memory_table(linked),
        "recipes": with_machines(losses.recipes_table(runs), runs),
    }


def write_page(page: Path, parts: dict[str, str], times: list[Row]) -> None:
    from report import charts

    text = fill(page.read_text(), parts)
    if times and "(step-time.svg)" in text:
        charts.draw_step_times(with_peers(times), page.with_name("step-time.svg"))
    page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--step-time", type=Path, help="(bench/results/step_time.jsonl)")
    add("--recipes", type=Path, help="(bench/results/recipes.jsonl)")
    add("--page", type=Path, nargs="+", default=[], help="Markdown files with marked places")
    arguments = parser.parse_args()
    for path in (arguments.step_time, arguments.recipes):
        if path and not path.exists():
            parser.error(f"there is no file {path}")
    try:
        times = jsonl.read(arguments.step_time or RESULTS / "step_time.jsonl")
        runs = jsonl.read(arguments.recipes or RESULTS / "recipes.jsonl")
        parts = make_parts(times, runs)
        for page in arguments.page:
            write_page(page, parts, times)
        if not arguments.page:
            print(sections(parts))
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
