"""Runs one rank of step_time.py. All ranks use the first GPU, unless one host has a GPU for each."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import jsonl

from .timing import Rank

SMALL_MODEL = {"layers": 1, "width": 64, "vocabulary": 1000, "context": 8}
TIMEOUT = timedelta(seconds=30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--gbit", type=float, required=True)
    parser.add_argument("--bits", type=float, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--sharded", action="store_true")
    parser.add_argument("--copies", action="store_true")
    parser.add_argument("--passes", type=int, default=1)
    arguments = parser.parse_args()

    on_gpu = arguments.device == "cuda"
    device, sizes = torch.device("cuda:0" if on_gpu else "cpu"), SMALL_MODEL if arguments.small else {}
    if on_gpu and not arguments.gbit and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"]):
        del os.environ["NCCL_HOSTID"]  # The launcher has each rank pose as a host.
        device = torch.device("cuda", int(os.environ["RANK"]))
    if on_gpu:  # A device mesh would otherwise take the GPU of LOCAL_RANK.
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=TIMEOUT)
    setup = device, sizes, arguments.bits, "eth0" if arguments.gbit else "lo"
    rank, settings = Rank(*setup), {}
    if arguments.sharded:  # Only this needs Transformers.
        from .sharded import ShardedRank

        settings = {"copies": arguments.copies, "passes": arguments.passes}
        rank = ShardedRank(*setup, **settings)
    rank.warm_up()
    for method in arguments.methods:
        row = {"gbit": arguments.gbit, "method": method, **settings, **rank.measure(method)}
        if method in ("gradwire", "auto"):
            row["bits"] = arguments.bits
        if dist.get_rank() == 0:
            jsonl.append(arguments.out, row)
            figures = f"{row['milliseconds']:7.1f} ms {row['bytes_per_step'] / 1e6:7.1f} MB"
            print(
                f"{arguments.gbit:4g} Gbit/s  {method:<9} {figures}  equal: {row['replicas_equal']}",
                flush=True,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
