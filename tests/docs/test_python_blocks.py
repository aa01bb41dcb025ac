"""Runs each Python block of the manual, as the only rank of a gloo group."""

import os

import numpy
import pytest
from pages import blocks_to_run

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch

pytestmark = pytest.mark.filterwarnings("ignore:gradwire. there is only one rank")

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
TORCHRUN |= {"TORCHELASTIC_RESTART_COUNT": "0", "GLOO_SOCKET_IFNAME": "lo"}

IMPORTED = {"numpy": numpy, "os": os, "torch": torch, "dist": dist}
IMPORTED |= {"DistributedDataParallel": DistributedDataParallel}


def network():
    return torch.nn.Linear(64, 64)


def given():
    """What blocks take for granted. If a new block needs another name, add it here."""
    return {
        "model": network(),
        "ddp_model": DistributedDataParallel(network()),
        "handle": gradwire.torch.attach(kept := DistributedDataParallel(network()), exchange="gather"),
        "_model_of_handle": kept,
        "rank": 0,
        "step_gradients": [numpy.ones((2, 4), numpy.float32)],
        "dense_lr": 1e-3,
        "changes": network().state_dict(),
        "apply": network().load_state_dict,
    }


@pytest.mark.parametrize("block", blocks_to_run("python"), ids=str)
def test_it_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    names = dict(IMPORTED)
    try:
        if "init_process_group" not in block.code:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            names |= given()
        exec(compile("\n" * (block.line - 1) + block.code, block.page, "exec"), names)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
