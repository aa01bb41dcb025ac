#!/usr/bin/env python3
"""Compares `gradwire train` at 1 bit with the dense exchange, over seeds and optimizers.

Exits with 1 if a target is missed, and with 2 if a run fails or leaves unequal replicas. Example:

    bench/train_accuracy.py --ranks 4 --device cuda --transport nccl --jobs 3
"""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

OPTIMIZERS = ("sgd", "adamw")
EXCHANGES = ("dense", "auto")
MIN_ACCURACY = 0.87
MAX_GAP = 0.005
MIN_SAVING_TIMES_RANKS = 56  # gather saves 28 times with 2 ranks, and 14 times with 4.
MAX_SHARDED_BITS = 3


@dataclass(frozen=True)
class Run:
    optimizer: str
    exchange: str
    used: str
    seed: int
    accuracy: float
    saving: float
    seconds: float
    placement: str


class RunFailed(Exception):
    pass


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/bin/gradwire")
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


def output_of(command: list[str], threads: int, timeout: float) -> str:
    environment = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_osc": "^ucx",
        "NCCL_RAS_ENABLE": "0",
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
    }
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike SIGKILL, this lets mpirun end its ranks.
            raise RunFailed(f"{shlex.join(command)} took over {timeout} s") from None
    if process.returncode != 0:
        raise RunFailed(f"{shlex.join(command)} exited with {process.returncode}:\n{stderr}")
    return stdout


def train(arguments: argparse.Namespace, optimizer: str, exchange: str, seed: int) -> Run:
    # Bound to cores, simultaneous jobs would all take the first ones.
    command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(arguments.ranks)]
    command += [str(arguments.program.resolve()), "train", "--json"]
    command += ["--device", arguments.device, "--transport", arguments.transport]
    command += ["--optimizer", optimizer, "--exchange", exchange, "--seed", str(seed)]
    if arguments.data is not None:
        command += ["--data", arguments.data]
    threads = max(1, len(os.sched_getaffinity(0)) // (arguments.jobs * arguments.ranks))
    report = json.loads(output_of(command, threads, arguments.timeout))
    if not report["replicas_equal"]:
        raise RunFailed(f"{shlex.join(command)} left unequal replicas")

    placement = f"{report['ranks']} ranks on {report['device']} over {report['transport']}"
    run = Run(
        optimizer,
        exchange,
        report["exchange"],
        seed,
        accuracy=report["accuracy"],
        saving=report["dense_bytes"] / report["bytes_sent"],
        seconds=report["seconds"],
        placement=placement + (", ranks share a GPU" if report["shared_gpu"] else ""),
    )
    print(f"{optimizer} {exchange} seed {seed}: {run.accuracy:.4f} in {run.seconds:.1f} s", file=sys.stderr)
    return run


def select(runs: list[Run], optimizer: str, exchange: str) -> list[Run]:
    return [run for run in runs if (run.optimizer, run.exchange) == (optimizer, exchange)]


def print_table(runs: list[Run]) -> None:
    print(f"{runs[0].placement}\n")
    print("| Optimizer | Exchange | Mean accuracy | By seed | Fewer bytes | Seconds a run |")
    print("|---|---|---|---|---|---|")
    for optimizer, exchange in itertools.product(OPTIMIZERS, EXCHANGES):
        group = select(runs, optimizer, exchange)
        by_seed = ", ".join(f"{run.accuracy:.4f}" for run in group)
        print(
            f"| {optimizer} | {group[0].used} | {fmean(run.accuracy for run in group):.4f} | {by_seed} "
            f"| {fmean(run.saving for run in group):.1f}x | {fmean(run.seconds for run in group):.1f} |"
        )


def targets(runs: list[Run], ranks: int) -> list[tuple[bool, str]]:
    """Whether each target is met, and what it is."""
    checks = []
    for optimizer in OPTIMIZERS:
        dense, shared = (fmean(run.accuracy for run in select(runs, optimizer, name)) for name in EXCHANGES)
        gap = shared - dense
        checks.append(
            (shared >= MIN_ACCURACY, f"{optimizer}: accuracy {shared:.4f}, at least {MIN_ACCURACY}")
        )
        checks.append((abs(gap) <= MAX_GAP, f"{optimizer}: {gap:+.4f} from dense, within {MAX_GAP}"))
    saving = min(run.saving for run in runs if run.exchange == "auto")
    dense_bits = 2 * 32 * (ranks - 1) / ranks
    least = max(MIN_SAVING_TIMES_RANKS / ranks, dense_bits / MAX_SHARDED_BITS)
    checks.append((saving >= least, f"{saving:.1f} times fewer bytes, at least {least:.3g}"))
    return checks


def main() -> int:
    arguments = parse_arguments()
    cases = itertools.product(OPTIMIZERS, EXCHANGES, range(1, arguments.seeds + 1))
    try:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            runs = list(pool.map(lambda case: train(arguments, *case), cases))
    except (RunFailed, OSError) as error:
        print(f"train_accuracy: {error}", file=sys.stderr)
        return 2
    print_table(runs)
    print()
    checks = targets(runs, arguments.ranks)
    for met, target in checks:
        print(f"{'met   ' if met else 'MISSED'}  {target}")
    return 0 if all(met for met, _ in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
