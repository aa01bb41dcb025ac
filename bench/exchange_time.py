#!/usr/bin/env python3
"""Times the exchanges on emulated hosts, beside the library's all-reduce and `gradwire plan`'s prediction.

    bench/exchange_time.py --out exchange.json     the CPU part, and the GPU part if there is a GPU
    bench/exchange_time.py --part gpu

Each part takes under a minute with 8 free cores. Ranks have a core each where there are enough, and share one
GPU. The exit status is 1 if a run fails or gives a wrong result.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from commands import CLUSTER, PROGRAM, output_of
from jsonl import Row
from report.markdown import count, table

ALL_REDUCES = ("MPI_Allreduce", "ncclAllReduce", "ncclAllReduce-bf16")
TIMEOUT_SECONDS = 300

# This shell script wraps a rank, and prints how much its host's interface sent meanwhile.
COUNTING = """counter=/sys/class/net/eth0/statistics/tx_bytes
before=$(cat $counter)
"$@" || exit
echo "tx_bytes $(($(cat $counter) - before))" >&2"""

# A run is the JSON of `gradwire bench exchange`, with the job's description and the interfaces' counts.
Run = dict[str, Any]


class Bench:
    """Runs `gradwire bench exchange` under launch/cluster, and keeps every run."""

    def __init__(self, program: Path, shrink: int) -> None:
        self.runs: list[Run] = []
        self._program, self._shrink = program, shrink
        self._cores = sorted(os.sched_getaffinity(0))

    def ask(self, *words: object) -> Any:
        return json.loads(output_of(self._program, *words, "--json", timeout=TIMEOUT_SECONDS)[0])

    def measure(self, device: str, hosts: int, rate: str, elements: int, *flags: str) -> Run:
        """One host has two ranks, and otherwise each has one.

        Only CPU ranks are held to one core each, since a GPU's rank needs more for NCCL's sockets.
        """
        elements //= self._shrink
        ranks = max(hosts, 2)
        link = f"{hosts} hosts, {rate}" if hosts > 1 else "shared memory"
        job = f"{device}, {link}, {count(elements)}" + ", too few cores" * (ranks > len(self._cores))
        print(job, file=sys.stderr)
        cores = ",".join(map(str, self._cores[:ranks] if device == "cpu" else self._cores))
        stdout, stderr = output_of(
            *("taskset", "--cpu-list", cores),
            *(CLUSTER, "--hosts", hosts, "--rate", rate, "--ranks-per-host", ranks // hosts, "--"),
            *("sh", "-c", COUNTING, "rank"),
            *(self._program, "bench", "exchange", "--json", "--elements", elements, *flags),
            *("--device", device, "--transport", "mpi" if device == "cpu" else "nccl", "--timeout", 60),
            timeout=TIMEOUT_SECONDS,
        )
        tx_bytes = [int(sent) for sent in re.findall(r"tx_bytes (\d+)", stderr)]
        added = {"job": job, "device": device, "hosts": hosts, "rate": rate, "tx_bytes": tx_bytes}
        run: Run = {**json.loads(stdout), **added}
        self.runs.append(run)
        return run


def gather_of(run: Run) -> Row:
    rows: list[Row] = run["rows"]
    return next(row for row in rows if row["exchange"] == "gather")


def ratio(run: Run, name: str, over: float, under: float, unit: str = "ms") -> list[str]:
    """Returns a line of the table."""
    return [run["job"], name, f"{over:.2f} / {under:.2f} {unit}", f"{over / under:.2f}"]


def speedups(run: Run) -> Iterator[list[str]]:
    """Compares each all-reduce with gather, which is what `auto` picks for 2 ranks."""
    for row in run["rows"]:
        if row["exchange"] in ALL_REDUCES:
            yield ratio(run, f"{row['exchange']} / gather", row["ms"], gather_of(run)["ms"])


def traffic(run: Run) -> list[str]:
    """The interface's counter includes start-up, checks, and the headers and acknowledgements of TCP."""
    name = f"interface / bytes_sent, {run['rows'][0]['exchange']}"
    return ratio(run, name, max(run["tx_bytes"]) / 1e6, run["total_bytes_sent"] / 1e6, "MB")


def predictions(bench: Bench, run: Run, reference: Run | None = None) -> Iterator[list[str]]:
    """Compares `plan` with the run: by its built-in costs, and by the codec's time in `reference`, if any."""
    elements = run["rows"][0]["elements"]
    job = ("--parameters", elements, "--ranks", run["hosts"], "--link", run["rate"], "--step-ms", 0)
    variants: dict[str, tuple[object, ...]] = {"plan": ()}
    if reference:
        gather = gather_of(reference)
        codec_ms = (gather["encode_ms"] + gather["decode_ms"]) * elements / gather["elements"]
        variants["plan --codec-ms"] = ("--codec-ms", codec_ms)
    for label, flags in variants.items():
        plan = bench.ask("plan", *job, "--device", run["device"], "--bits", 1, *flags)
        predicted = {row["exchange"]: row["ms"] for row in plan["rows"]}
        for row in run["rows"]:
            if (name := row["exchange"]) in predicted:
                yield ratio(run, f"{label} / measured, {name}", predicted[name], row["ms"])


def cpu_part(bench: Bench) -> Iterator[list[str]]:
    headline = bench.measure("cpu", 2, "1gbit", 2**24)
    yield from speedups(headline)
    for hosts, rate, elements in ((2, "100gbit", 2**24), (1, "1gbit", 2**18), (1, "1gbit", 2**24)):
        yield from speedups(bench.measure("cpu", hosts, rate, elements, "--exchange", "gather"))
    for exchange in ("gather", "sharded"):
        yield traffic(bench.measure("cpu", 3, "1gbit", 2**23, "--exchange", exchange, "--no-baseline"))
    yield from predictions(bench, headline, headline)
    for hosts, rate, elements in ((3, "100mbit", 2**20), (4, "2.5gbit", 2**24), (8, "1gbit", 2**23)):
        yield from predictions(bench, bench.measure("cpu", hosts, rate, elements, "--no-baseline"), headline)


def gpu_part(bench: Bench) -> Iterator[list[str]]:
    """The ranks share the GPU, which adds milliseconds to each collective that `plan` knows nothing of."""
    headline = bench.measure("cuda", 2, "10gbit", 2**27)
    yield from speedups(headline)
    yield from predictions(bench, headline)
    for hosts, exchange in ((3, "gather"), (4, "sharded")):
        slow = bench.measure("cuda", hosts, "1gbit", 2**27, "--exchange", exchange, "--no-baseline")
        yield traffic(slow)
        yield from predictions(bench, slow)


PARTS = {"cpu": cpu_part, "gpu": gpu_part}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", choices=PARTS, action="append", help="only this part; may be repeated")
    parser.add_argument("--out", type=Path, help="where to save all runs as JSON")
    parser.add_argument("--shrink", type=int, default=1, help="divide all sizes by this, for a trial")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    arguments = parser.parse_args()
    if not 1 <= arguments.shrink <= 1024:
        parser.error("--shrink is from 1 to 1024")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    bench = Bench(arguments.program.resolve(), arguments.shrink)
    parts = arguments.part or (PARTS if bench.ask("info")["nccl"]["available"] else ["cpu"])
    lines: list[list[str]] = []
    try:
        for part in parts:
            lines.extend(PARTS[part](bench))
    finally:
        print(table(["Job", "Ratio of", "Figures", "Ratio"], lines))
        if arguments.out:
            arguments.out.write_text(json.dumps(bench.runs, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"exchange_time.py: {error}")
