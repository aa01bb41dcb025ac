#!/usr/bin/env python3
"""Compares `gradwire train` at 1 bit with the dense exchange, over seeds and optimizers.

    bench/train_accuracy.py --ranks 4 --device cuda --transport nccl --jobs 3

The exit status is 1 if a run fails or leaves unequal replicas.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from commands import PROGRAM, output_of
from jsonl import Row
from report.markdown import table

OPTIMIZERS = ("sgd", "adamw")
EXCHANGES = ("dense", "auto")

# These settings let Open MPI run as root, and keep the ranks' traffic on this machine.
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_osc": "^ucx",
    "NCCL_RAS_ENABLE": "0",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--transport", choices=("auto", "mpi", "nccl"), default="auto")
    parser.add_argument("--data", metavar="DIR")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 1")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; above 1, times mean little")
    parser.add_argument("--timeout", type=float, default=600, help="seconds a run")
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.seeds < 1 or arguments.jobs < 1:
        parser.error("--ranks must be at least 2, and --seeds and --jobs at least 1")
    return arguments


def train(arguments: argparse.Namespace, optimizer: str, exchange: str, seed: int) -> Row:
    """Returns the JSON of `gradwire train`."""
    threads = max(1, len(os.sched_getaffinity(0)) // (arguments.jobs * arguments.ranks))
    stdout, _ = output_of(
        # If mpirun bound ranks to cores, simultaneous jobs would all take the first ones.
        *("mpirun", "--oversubscribe", "--bind-to", "none", "-np", arguments.ranks),
        *(arguments.program.resolve(), "train", "--json", "--seed", seed),
        *("--device", arguments.device, "--transport", arguments.transport),
        *("--optimizer", optimizer, "--exchange", exchange),
        *(() if arguments.data is None else ("--data", arguments.data)),
        timeout=arguments.timeout,
        environment={**ENVIRONMENT, "OMP_NUM_THREADS": str(threads), **os.environ},
    )
    run: Row = json.loads(stdout)
    name = f"{optimizer} {exchange} seed {seed}"
    if not run["replicas_equal"]:
        raise ValueError(f"{name} left unequal replicas")
    print(f"{name}: {run['accuracy']:.4f} in {run['seconds']:.1f} s", file=sys.stderr)
    return run


def summarize(runs: list[Row]) -> list[str]:
    """Returns the table's cells for runs that differ only in their seed."""
    return [
        runs[0]["exchange"],
        f"{fmean(run['accuracy'] for run in runs):.4f}",
        ", ".join(f"{run['accuracy']:.4f}" for run in runs),
        f"{fmean(run['dense_bytes'] / run['bytes_sent'] for run in runs):.1f}x",
        f"{fmean(run['seconds'] for run in runs):.1f}",
    ]


def main() -> None:
    arguments = parse_arguments()
    seeds = range(1, arguments.seeds + 1)
    cases = list(product(OPTIMIZERS, EXCHANGES, seeds))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = dict(zip(cases, pool.map(lambda case: train(arguments, *case), cases), strict=True))
    first = runs[cases[0]]
    sharing = ", ranks share a GPU" if first["shared_gpu"] else ""
    print(f"{first['ranks']} ranks on {first['device']} over {first['transport']}{sharing}\n")
    lines = [
        [optimizer, *summarize([runs[optimizer, exchange, seed] for seed in seeds])]
        for optimizer, exchange in product(OPTIMIZERS, EXCHANGES)
    ]
    print(table(["Optimizer", "Exchange", "Mean accuracy", "By seed", "Fewer bytes", "Seconds a run"], lines))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"train_accuracy.py: {error}")
