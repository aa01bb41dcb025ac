#!/usr/bin/env python3
"""Makes tables from the files of step_time.py and train_quality.py, and judges the project's targets.

    bench/training_report.py                             print the tables of the published results
    bench/training_report.py --page docs/training.md     fill that page, and draw its plots beside it

Only --page needs matplotlib. A missed target is only reported.
"""

import argparse
import sys
from pathlib import Path

from quality import results
from quality.study import Row
from training_tables import losses, speed
from training_tables.markdown import fill, table

RESULTS = Path(__file__).resolve().parent / "results"


def with_machines(text: str, rows: list[Row]) -> str:
    machines = sorted({f"{row['device']} with PyTorch {row['torch']}" for row in rows})
    return f"{text}\n\nMeasured on {' and '.join(machines)}." if rows else text


def make_parts(times: list[Row], runs: list[Row], compute_seconds: float) -> dict[str, str]:
    targets = speed.targets(times) + losses.targets(runs)
    return {
        "step time": f"{with_machines(speed.times_table(times), times)} {speed.defeats(times)}".rstrip(),
        "memory": speed.memory_table(times),
        "gpt": with_machines(losses.budget_table(runs, "gpt"), runs),
        "cnn": losses.budget_table(runs, "cnn"),
        "sweep": losses.sweep_table(runs),
        "time to loss": losses.time_table(runs, compute_seconds),
        "targets": table(["Target", "Bound", "Measured", ""], [target.cells() for target in targets]),
    }


def write_page(page: Path, parts: dict[str, str], times: list[Row], runs: list[Row]) -> None:
    from training_tables import plots

    text = page.read_text()
    if times:
        plots.draw_step_times(times, page.with_name("step-time.svg"))
        parts["step time"] = f"![Step times](step-time.svg)\n\n{parts['step time']}"
    if losses.series_of(runs, losses.MAIN_TASK):
        plots.draw_losses(runs, page.with_name("quality.svg"))
        parts["gpt"] = f"![The GPT's loss with AdamW](quality.svg)\n\n{parts['gpt']}"
    page.write_text(fill(text, parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--step-time", type=Path, help="(bench/results/step_time.jsonl)")
    add("--quality", type=Path, help="(bench/results/quality.jsonl)")
    add("--compute-ms", type=float, default=2, help="a worker's time for a step of the small GPT (2)")
    add("--page", type=Path, help="a Markdown file with marked places")
    arguments = parser.parse_args()
    for path in (arguments.step_time, arguments.quality):
        if path and not path.exists():
            parser.error(f"there is no file {path}")
    try:
        times = results.read(arguments.step_time or RESULTS / "step_time.jsonl")
        runs = results.read(arguments.quality or RESULTS / "quality.jsonl")
        parts = make_parts(times, runs, arguments.compute_ms / 1e3)
        if arguments.page:
            write_page(arguments.page, parts, times, runs)
        else:
            print("\n\n".join(f"## {name}\n\n{text}" for name, text in parts.items()))
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
