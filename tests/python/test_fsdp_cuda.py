"""The order of the streams under FSDP2: the caller's, FSDP's own, and the Sharer's."""

import gc
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from fsdp_rig import mesh_of, sharded, shards_of
from small_model import inputs, loss_of
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.utils import clip_grad_norm_

import gradwire.torch.fsdp
from gradwire.torch._process_group import Nccl

MILLISECOND = 2_000_000  # In the GPU's cycles.
# FSDP drops the buffer of a 16-bit reduction as soon as it has queued the cast.
POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)


def attached(rank, has_own_group=False, **options):
    mesh = mesh_of(rank)
    model = sharded(rank, mesh=mesh["shard"] if has_own_group else mesh, mp_policy=POLICY)
    if has_own_group:
        return model, gradwire.torch.fsdp.attach(model, mesh.get_group("replicate"), bits=1.0, **options)
    return model, gradwire.torch.attach(model, bits=1.0, **options)


def step(model, optimizer, batch, skips=False):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    clip_grad_norm_(model.parameters(), 0.1)
    if not skips:
        optimizer.step()


def never_waits(rank):
    model, handle = attached(rank, rebalance=False)  # A review waits.
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), inputs(rank, 0)
    for _ in range(4):  # Buckets shake hands, and kernels are loaded.
        step(model, optimizer, batch)
    gc.collect()  # Freeing an earlier test's Sharer would wait for the GPU.
    torch.cuda.synchronize()
    torch.cuda._sleep(2000 * MILLISECOND)
    woke = torch.cuda.current_stream().record_event()
    step(model, optimizer, batch)
    assert not woke.query(), "the host has waited for the GPU"
    assert handle.stats().steps == 5


def test_the_host_does_not_wait(ranks_of):
    ranks_of(4, "cuda").run(never_waits)


def trained(rank, has_own_group, delay=0):
    model, handle = attached(rank, has_own_group)
    model[1].register_full_backward_hook(lambda *_: torch.cuda._sleep(delay))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate([inputs(rank, number) for number in range(5)]):
        step(model, optimizer, batch, skips=number == 3)
    return shards_of(model.parameters()), handle.residual("2.weight")


def bears_delays(rank, has_own_group):
    on_stream = Nccl._on

    def late(collectives, stream):
        with on_stream(collectives, stream):
            torch.cuda._sleep(50 * MILLISECOND)
        return on_stream(collectives, stream)

    expected = trained(rank, has_own_group)
    with mock.patch.object(Nccl, "_on", late):
        slow_link = trained(rank, has_own_group)
    with torch.cuda.stream(torch.cuda.Stream()):
        slow_caller = trained(rank, has_own_group, 50 * MILLISECOND)
    for found in (slow_link, slow_caller):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("has_own_group", [False, True], ids=["replicas", "own_group"])
def test_a_late_stream_changes_no_bit(ranks_of, has_own_group):
    ranks_of(4, "cuda").run(bears_delays, has_own_group)
