"""Runs `gradwire bench exchange` under launch/cluster, and `gradwire plan` for the same job."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CLUSTER = Path(__file__).resolve().parents[2] / "launch/cluster"
TIMEOUT_SECONDS = 300

# Wraps a rank, and prints how much its host's interface sent meanwhile.
COUNTING = """counter=/sys/class/net/eth0/statistics/tx_bytes
before=$(cat $counter)
"$@" || exit
echo "tx_bytes $(($(cat $counter) - before))" >&2"""

Document = dict[str, Any]


@dataclass(frozen=True)
class Run:
    device: str
    hosts: int
    rate: str
    document: Document

    def __str__(self) -> str:
        elements = self.document["rows"][0]["elements"]
        size = f"2^{elements.bit_length() - 1}" if elements.bit_count() == 1 else str(elements)
        link = f"{self.hosts} hosts, {self.rate}" if self.hosts > 1 else "shared memory"
        return f"{self.device}, {link}, {size}"

    def row(self, exchange: str) -> Document:
        rows: list[Document] = self.document["rows"]
        return next(row for row in rows if row["exchange"] == exchange)


def output_of(*words: object, cores: list[int] | None = None) -> tuple[Document, str]:
    """The command's JSON and its stderr."""
    command = [str(word) for word in words]
    if cores:
        command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike SIGKILL, this lets launch/cluster end its ranks.
            raise
    if process.returncode != 0:
        raise ValueError(f"a run ended with status {process.returncode}:\n{stderr.strip()}")
    return json.loads(stdout), stderr


class Bench:
    """Keeps the documents of all its runs."""

    def __init__(self, program: Path, shrink: int) -> None:
        self.program = program
        self.shrink = shrink
        self.cores = sorted(os.sched_getaffinity(0))
        self.documents: list[Document] = []

    def has_nccl(self) -> bool:
        return bool(output_of(self.program, "info", "--json")[0]["nccl"]["available"])

    def measure(
        self, device: str, hosts: int, rate: str, elements: int, *flags: str, ranks_per_host: int = 1
    ) -> Run:
        """On the CPU each rank has one core; a GPU's rank also needs some for NCCL's sockets."""
        start = time.monotonic()
        cluster = (CLUSTER, "--hosts", hosts, "--rate", rate, "--ranks-per-host", ranks_per_host, "--")
        bench = (self.program, "bench", "exchange", "--json", "--elements", elements // self.shrink, *flags)
        placement = ("--device", device, "--transport", "mpi" if device == "cpu" else "nccl", "--timeout", 60)
        cores = self.cores[: hosts * ranks_per_host] if device == "cpu" else None
        document, stderr = output_of(*cluster, "sh", "-c", COUNTING, "rank", *bench, *placement, cores=cores)
        document["rate"] = rate
        document["tx_bytes"] = [int(count) for count in re.findall(r"tx_bytes (\d+)", stderr)]
        self.documents.append(document)
        run = Run(device, hosts, rate, document)
        print(f"{run}: {time.monotonic() - start:.1f} s", file=sys.stderr)
        return run

    def predict(self, run: Run, *flags: object) -> dict[str, float]:
        """The milliseconds of each exchange at 1 bit."""
        document, _ = output_of(
            *(self.program, "plan", "--json", "--parameters", run.document["rows"][0]["elements"]),
            *("--ranks", run.hosts, "--link", run.rate, "--step-ms", 0, "--bits", 1, "--device", run.device),
            *flags,
        )
        return {row["exchange"]: row["ms"] for row in document["rows"]}
