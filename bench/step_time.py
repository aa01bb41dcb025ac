#!/usr/bin/env python3
"""Times a DDP step of GPT-2 (124M) on 2 emulated hosts, which share one GPU, with each way to average.

    bench/step_time.py --out step_time.jsonl
    bench/step_time.py --out trial.jsonl --small --device cpu --gbit 1
    bench/step_time.py --out auto.jsonl --methods none float32 gradwire auto --shared-memory
    bench/step_time.py --out alone.jsonl --alone
    bench/step_time.py --out sharded.jsonl --sharded --gbit 10
    bench/step_time.py --out sharded.jsonl --sharded --gbit 10 --copies --passes 6

The method gradwire has a fixed budget, and auto is timed once it has chosen its own. With --shared-memory
both ranks also run on one host, whose rows have a rate of 0. NCCL takes shared memory or NVLink there only if
each rank has a GPU. Otherwise it takes the loopback interface, as gloo does.

With --alone one rank has the GPU to itself and no link, so a step shows what each hook computes. gradwire
then encodes as usual, and decodes one message.

With --sharded each host has 2 ranks, over which FSDP2 shards a Llama of 1.2 billion parameters. bfloat16 and
float32 are then FSDP's own all-reduce. It needs Transformers, and about 120 GB on the GPU, as an H200 has.
Ranks that share a GPU reach each other through sockets even inside a host, and those take most of the step.
With --copies, copies on the GPU stand in for that traffic, so the times are nearer to those with NVLink. Each
rank then sees only its own shards. What crosses the hosts is unchanged.

Each measurement is added to the file, and those that are there already are skipped. The exit status is 1 if
one failed or left replicas unequal. bench/training_report.py makes tables and charts from the file.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import jsonl
from commands import CLUSTER, QUICKER_SOCKETS

BENCH = Path(__file__).resolve().parent
METHODS = ("none", "gradwire", "auto", "bfloat16", "float32", "powersgd")
WITH_BITS = ("gradwire", "auto")
HOSTS = 2
SHARDS = 2
SHORTEST_LAUNCH_SECONDS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="a file of JSON lines")
    add("--gbit", type=float, nargs="*", default=[10, 1, 25], help="the links' rates (10 1 25)")
    add("--shared-memory", action="store_true", help="also run both ranks on one host")
    add("--alone", action="store_true", help="run one rank, in place of all links")
    add("--sharded", action="store_true", help="a Llama under FSDP2, in place of GPT-2 under DDP")
    add("--copies", action="store_true", help="with --sharded, send nothing inside a host")
    add("--passes", type=int, default=1, help="with --sharded, the backward passes of a step (1)")
    add("--bits", type=float, default=1.0, help="gradwire's budget, and the least that auto may take (1)")
    add("--methods", choices=METHODS, nargs="+", default=METHODS, help="(all)")
    add("--seconds", type=float, default=600, help="when to stop (600)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="(cuda)")
    add("--small", action="store_true", help="a tiny model, for a trial")
    arguments = parser.parse_args()
    numbers = arguments.seconds, arguments.bits, arguments.passes, *arguments.gbit
    if not all(0 < value < math.inf for value in numbers):
        parser.error("--seconds, --bits, --passes and --gbit must be above zero")
    if not arguments.sharded and (arguments.copies or arguments.passes > 1):
        parser.error("--copies and --passes need --sharded")
    if arguments.sharded and (arguments.alone or arguments.shared_memory):
        parser.error("--sharded needs two hosts")
    if arguments.sharded:
        arguments.methods = [method for method in arguments.methods if method != "powersgd"]
    arguments.gbit = [0.0] if arguments.alone else arguments.gbit + [0.0] * arguments.shared_memory
    if not arguments.gbit:
        parser.error("there is no link to time: give --gbit a rate, or --shared-memory")
    return arguments


def ranks_of(arguments: argparse.Namespace) -> int:
    return 1 if arguments.alone else HOSTS * (SHARDS if arguments.sharded else 1)


def launch(arguments: argparse.Namespace, gbit: float, methods: list[str], seconds: float) -> None:
    hosts = HOSTS if gbit else 1
    places = [f"--hosts={hosts}", f"--ranks-per-host={ranks_of(arguments) // hosts}"]
    command = [str(CLUSTER), *places, f"--rate={gbit or 1:g}gbit", "--"]
    command += [sys.executable, "-m", "step_timing.rank", *methods, f"--out={arguments.out}"]
    command += [f"--gbit={gbit}", f"--bits={arguments.bits}", f"--device={arguments.device}"]
    command += ["--small"] * arguments.small + ["--sharded"] * arguments.sharded
    command += ["--copies"] * arguments.copies + [f"--passes={arguments.passes}"]
    path = os.pathsep.join(filter(None, [str(BENCH), os.environ.get("PYTHONPATH")]))
    try:
        environment = {**(QUICKER_SOCKETS if arguments.sharded else {}), **os.environ, "PYTHONPATH": path}
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        print(f"{gbit:g} Gbit/s: out of time", file=sys.stderr)


def missing(arguments: argparse.Namespace, gbit: float, methods: list[str]) -> list[str]:
    done = {
        row["method"]
        for row in jsonl.read(arguments.out)
        if (row["gbit"], row["ranks"]) == (gbit, ranks_of(arguments))
        and (row.get("copies", False), row.get("passes", 1)) == (arguments.copies, arguments.passes)
        and (row["method"] not in WITH_BITS or row.get("bits", 1) == arguments.bits)
    }
    return [method for method in methods if method not in done]


def measure(arguments: argparse.Namespace) -> list[str]:
    """Returns what went wrong. A method that fails ends its launch, so the next launch takes the others."""
    deadline = time.monotonic() + arguments.seconds
    methods = list(dict.fromkeys(arguments.methods))
    problems = []
    arguments.out.touch()
    for gbit in arguments.gbit:
        while left := missing(arguments, gbit, methods):
            if (seconds := deadline - time.monotonic()) < SHORTEST_LAUNCH_SECONDS:
                print(f"{gbit:g} Gbit/s: no time for {', '.join(left)}", file=sys.stderr)
                break
            launch(arguments, gbit, left, seconds)
            if (unfinished := missing(arguments, gbit, left)) and time.monotonic() < deadline:
                problems.append(f"{unfinished[0]} failed at {gbit:g} Gbit/s, and was not tried again")
                if unfinished[0] == "none":
                    return problems  # The launch itself does not work.
                methods.remove(unfinished[0])
    for row in jsonl.read(arguments.out):
        if not row["finite"] or (row["method"] != "none" and not row["replicas_equal"]):
            problems.append(f"{row['method']} left unequal or non-finite replicas at {row['gbit']:g} Gbit/s")
    return problems


def main() -> None:
    try:
        problems = measure(parse_arguments())
    except (OSError, ValueError) as error:
        problems = [str(error)]
    if problems:
        sys.exit("\n".join(f"step_time.py: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
