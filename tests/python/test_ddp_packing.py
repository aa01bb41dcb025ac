"""The DDP hook with packed residuals: when it packs them, what that loses, and the memory that it saves."""

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import SMALL_BUCKETS, Probe, Rig
from ranks import heap_bytes
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch


def packs(rank):
    ddp = {**SMALL_BUCKETS, "find_unused_parameters": True}
    rig, resumed = (Rig(rank, ddp=ddp, pack_residuals=True) for _ in range(2))
    for step, without in enumerate([(), (), ("b",), ()]):
        rig.step(rig.inputs(step, without))
    rig.check_books(1e-4)
    assert resumed.handle.load_state_dict(rig.handle.state_dict()).exact
    torch.testing.assert_close(resumed.steps([4, 5]), rig.steps([4, 5]), rtol=0, atol=0)


def test_packed_residuals_lose_next_to_nothing_and_resume_exactly(ranks):
    ranks.run(packs)


def lost_share(rank, rows, **options):
    rig = Rig(rank, Probe({"weight": (rows, 4096)}), exchange="gather", shaping=False, **options)
    rig.steps([0])
    given = rig.given["weight"]
    return float((given - rig.received["weight"] - rig.residuals()["weight"]).norm() / given.norm())


def test_only_a_large_model_is_packed_by_default(ranks_of):
    alone = ranks_of(1, "cpu")
    assert alone.run(lost_share, 4095)[0] < 1e-6 < alone.run(lost_share, 4096)[0] < 1e-4
    assert alone.run(lost_share, 4096, pack_residuals=False)[0] < 1e-6


def bytes_a_parameter(rank, heads, packs):
    """After `attach`, and after some steps. DDP starts with a bucket for each type."""
    shapes = dict.fromkeys((f"body{index}" for index in range(16)), (512, 512))
    dtypes = dict.fromkeys(shapes, torch.bfloat16)
    shapes |= dict.fromkeys((f"head{index}" for index in range(heads)), (512, 512))
    model = DistributedDataParallel(Probe(shapes, dtypes), bucket_cap_mb=0.5)
    before = heap_bytes()
    gradwire.torch.attach(model, 1.0, exchange="gather", rebalance=False, pack_residuals=packs)
    at_first = heap_bytes() - before
    for _ in range(4):
        model(dict.fromkeys(shapes, 1.0)).backward()
    return torch.tensor([at_first, heap_bytes() - before]) / (len(shapes) * 512 * 512)


@pytest.mark.parametrize("heads", [0, 1, 2])
def test_packing_saves_memory_from_the_start_and_once_ddp_has_rebuilt_its_buckets(ranks_of, heads):
    alone, used = ranks_of(1, "cpu"), []
    for packs in (False, True):
        alone.close()  # An earlier model could be freed in the middle of the measurement.
        used += alone.run(bytes_a_parameter, heads, packs)
    assert (used[0] - used[1]).min() > 3.5, used
