"""One replica of churn.py. It trains the GPT on bytes of text, and reports every attempt at a step."""

import argparse
import hashlib
import math
import os
import socket
import sysconfig
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft

import gradwire.torch.torchft
from gradwire.torch._torchft.link import quorum_of
from quality.gpt import Gpt

PROBED = "0.mlp.in"
SEQUENCES = 24  # In a step. Any number of replicas up to 4 divides it, so all runs see the same tokens.


def text() -> torch.Tensor:
    """The top of Python's standard library, which every machine has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, gpt: Gpt, seed: int) -> None:
        super().__init__()
        self.gpt = gpt
        flat = gpt.initial_parameters(torch.Generator().manual_seed(seed), {}, torch.device("cpu"))
        self.names = list(gpt.shapes())
        self.weights = torch.nn.ParameterList(each.clone() for each in gpt.split(flat).values())

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        weights = {name: weight[None] for name, weight in zip(self.names, self.weights, strict=True)}
        return self.gpt.loss(weights, batch[None])


def sequences(tokens: torch.Tensor, count: int, context: int, seed: int) -> torch.Tensor:
    starts = torch.randint(len(tokens) - context, (count, 1), generator=torch.Generator().manual_seed(seed))
    return tokens[starts + torch.arange(context + 1)].long()


def rate_at(step: int, steps: int, peak: float) -> float:
    return peak * min((step + 1) / (0.1 * steps), 0.5 + 0.5 * math.cos(math.pi * step / steps))


def train(
    flags: argparse.Namespace,
    tokens: torch.Tensor,
    lighthouse: str,
    joins_at: float,
    report: Callable[..., None],
    pause: Callable[[], None],
) -> None:
    """Never returns: after the last step it goes on healing others.

    `joins_at` is a reading of time.monotonic. `pause` comes before each quorum.
    """
    device, timeout = torch.device(flags.device), timedelta(seconds=flags.timeout)
    if device.type == "cuda":
        os.environ["NCCL_HOSTID"] = socket.gethostname()  # So replicas can share a GPU.
    gpt = Gpt(vocabulary=256, layers=flags.layers, width=flags.width, heads=2, context=flags.context)
    network = Network(gpt, flags.seed).to(device)
    adam = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95))
    # A GPU's first pass loads libraries and kernels, for longer than the peers would wait.
    network(sequences(tokens, SEQUENCES // 4, gpt.context, 0).to(device)).backward()
    time.sleep(max(joins_at - time.monotonic(), 0))

    def load(state: dict[str, Any]) -> None:
        network.load_state_dict(state["network"])
        adam.load_state_dict(state["adam"])

    store = dist.TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
    group = (torchft.ProcessGroupNCCL if device.type == "cuda" else torchft.ProcessGroupGloo)(timeout)
    manager = gradwire.torch.torchft.Manager(
        group,
        load,
        lambda: {"network": network.state_dict(), "adam": adam.state_dict()},
        min_replica_size=2,
        timeout=10 * timeout,
        quorum_timeout=40 * timeout,
        rank=0,
        world_size=1,
        store_addr=socket.gethostname(),
        store_port=store.port,
        hostname=socket.gethostname(),
        lighthouse_addr=lighthouse,
        replica_id=socket.gethostname(),
    )
    model = gradwire.torch.torchft.DistributedDataParallel(network, bucket_cap_mb=0.25)
    handle = gradwire.torch.torchft.attach(manager, model, bits=flags.bits)
    optimizer = torchft.Optimizer(manager, adam)

    probed = network.weights[place := network.names.index(PROBED)]
    directions = torch.randn(4, probed.numel(), generator=torch.Generator().manual_seed(0)).double()

    def probe(tensor: torch.Tensor) -> list[float]:
        return list((directions @ tensor.flatten().cpu().double()).tolist())

    def residual() -> list[float]:
        return probe(handle.residual(f"weights.{place}"))

    probed.register_hook(lambda gradient: report("gradient", gradient=probe(gradient)))
    held_out, training = tokens[: len(tokens) // 20], tokens[len(tokens) // 20 :]
    regrouped, has_finished = None, False
    while True:
        pause()
        optimizer.zero_grad()
        step, ranks = manager.current_step(), manager.num_participants()
        if manager.errored():
            manager.should_commit()
            report("refused")
            continue
        is_fresh = manager.regrouped is not regrouped and manager.regrouped and manager.regrouped.fresh
        regrouped = manager.regrouped
        quorum = quorum_of(group)
        report("begun", step=step, quorum=quorum, ranks=ranks, fresh=bool(is_fresh), residual=residual())
        if step == flags.steps:
            if not has_finished:
                with torch.no_grad():
                    loss = float(network(sequences(held_out, 512, gpt.context, 0).to(device)))
                weights = b"".join(each.detach().cpu().numpy().tobytes() for each in network.weights)
                report("finished", loss=loss, weights=hashlib.sha256(weights).hexdigest())
            has_finished = True
            time.sleep(0.2)
            continue

        batch = sequences(training, SEQUENCES, gpt.context, flags.seed * flags.steps + step)
        model(batch.chunk(ranks)[manager.participating_rank()].to(device)).backward()
        result = probe(probed.grad)
        adam.param_groups[0]["lr"] = rate_at(step, flags.steps, flags.rate)
        optimizer.step()
        if manager.current_step() > step:
            report("committed", step=step, result=result, residual=residual())
        else:
            report("refused")
