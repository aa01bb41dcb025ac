#!/usr/bin/env python3
"""Runs `gradwire bench codec`, adds PyTorch's operations as baselines, and prints tables or draws a chart.

    bench/codec_baselines.py --out rows.json                      measure everything (needs PyTorch)
    bench/codec_baselines.py --rows bench.json --out rows.json    add PyTorch to the program's saved output
    bench/codec_baselines.py --rows rows.json --chart speed.svg   draw (needs matplotlib)

The exit status is 1 if a row has a wrong result.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from commands import PROGRAM
from report.codec import Document, headline_elements, tables
from report.markdown import sections


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=Path, help="saved JSON, in place of running the program")
    parser.add_argument("--out", type=Path, help="where to save all rows as JSON")
    parser.add_argument("--chart", type=Path, help="where to draw the chart: .svg or .png")
    parser.add_argument("--no-torch", action="store_true", help="do not add PyTorch's rows")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--device", default="auto", help="for the program")
    parser.add_argument("--elements", help="for the program")
    return parser.parse_args()


def load(arguments: argparse.Namespace) -> Document:
    """The program prints all rows even if one is wrong, so only a lack of output is an error here."""
    if arguments.rows:
        text = arguments.rows.read_text()
    else:
        command = [str(arguments.program.resolve()), "bench", "codec", "--json", "--device", arguments.device]
        command += ["--elements", arguments.elements] if arguments.elements else []
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=3600, check=False)
        if not result.stdout:
            raise ValueError(f"{arguments.program} ended with status {result.returncode}")
        text = result.stdout
    document: Document = json.loads(text)
    if not isinstance(document, dict) or not document.get("rows") or "device_name" not in document:
        raise ValueError("that is not the output of `gradwire bench codec --json`")
    return document


def main() -> None:
    arguments = parse_arguments()
    document = load(arguments)
    try:
        if not arguments.no_torch and "torch" not in document:
            from torch_sparsifiers import add_torch_rows

            add_torch_rows(document, headline_elements(document))
    finally:
        if arguments.out:
            arguments.out.write_text(json.dumps(document, indent=1) + "\n")
    print(sections(tables(document)))
    if wrong := sum(not row["verified"] for row in document["rows"]):
        raise ValueError(f"{wrong} of {len(document['rows'])} rows gave a wrong result")
    if arguments.chart:
        from report.charts import draw_codecs

        draw_codecs(document, arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, ValueError, subprocess.TimeoutExpired) as error:
        sys.exit(f"codec_baselines.py: {error}")
