#!/usr/bin/env python3
"""Measures the exchanges on emulated hosts with launch/cluster, and judges the project's targets.

    bench/exchange_targets.py --out targets.json     the CPU part, and the GPU part if there is a GPU
    bench/exchange_targets.py --part gpu

Each part takes under a minute with 8 free cores. Ranks have a core each where there are enough, and share one
GPU. The exit status is 1 if a run fails or a row is not verified. A missed target is only reported.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from exchange_report.runs import Bench
from exchange_report.targets import PARTS, Result, table

PROGRAM = Path(__file__).resolve().parents[1] / "build/bin/gradwire"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", choices=PARTS, action="append", help="only this part; may be repeated")
    parser.add_argument("--out", type=Path, help="where to save the verdicts and all runs as JSON")
    parser.add_argument("--shrink", type=int, default=1, help="divide all sizes by this, for a trial")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    arguments = parser.parse_args()
    if not 1 <= arguments.shrink <= 1024:
        parser.error("--shrink is from 1 to 1024")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    bench = Bench(arguments.program.resolve(), arguments.shrink)
    parts = arguments.part or [part for part in PARTS if part == "cpu" or bench.has_nccl()]
    results: list[Result] = []
    try:
        for part in parts:
            results.extend(PARTS[part](bench))
    finally:
        if results:
            print(table(results))
        if arguments.shrink > 1:
            print(f"\nSizes are divided by {arguments.shrink}, and the targets are not set for them.")
        if arguments.out:
            verdicts = [{**result._asdict(), "verdict": result.verdict()} for result in results]
            document = {"shrink": arguments.shrink, "results": verdicts, "runs": bench.documents}
            arguments.out.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        sys.exit(f"exchange_targets: {error}")
