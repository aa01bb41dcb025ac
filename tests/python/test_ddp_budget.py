"""set_bits and bits="auto", under DDP."""

import logging.handlers

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import SHAPES, SMALL_BUCKETS, Probe, Rig, assert_equal, warnings_of
from ranks import from_all_ranks
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch


def warm_up_then_exempt(rank):
    rigs = []
    assert not warnings_of(lambda: rigs.append(Rig(rank, ddp=SMALL_BUCKETS, bits="dense")))
    (rig,) = rigs
    rig.steps(range(6))
    assert rig.handle.budget().resting
    assert "gradwire/worst_rows" not in rig.handle.metrics()
    rig.handle.set_bits(1)
    rig.steps(range(6, 8))
    rig.handle.set_bits("dense", ["b"])
    rig.steps(range(8, 10))
    assert rig.handle.budget().tensors["b"] == "dense"
    assert not rig.residuals()["b"].any()

    # The residuals follow the optimizer again: a pass that is thrown away leaves no trace.
    optimizer = torch.optim.SGD(rig.model.parameters(), lr=0)
    optimizer.step()
    before = rig.residuals()
    optimizer.zero_grad()
    rig.ddp(rig.inputs(10)).backward()
    optimizer.zero_grad()
    assert_equal(rig.residuals(), before)
    rig.check_books()

    odd = rank.index == 1
    with pytest.raises(KeyError if odd else gradwire.Error, match="nothing"):
        rig.handle.set_bits(2, ["nothing" if odd else "a"])
    with pytest.raises(gradwire.Error, match="many"):
        rig.handle.set_bits("many" if odd else 2)


def test_a_dense_warm_up_and_an_exempt_layer_lose_nothing(ranks):
    ranks.run(warm_up_then_exempt)


def skip_into_a_rest(rank):
    """The passes that drain the residuals are added up with later ones, and then all are thrown away."""
    rig = Rig(rank)
    optimizer = torch.optim.SGD(rig.model.parameters(), lr=0)
    rig.steps([0])
    optimizer.step()
    rig.handle.set_bits("dense")
    optimizer.zero_grad()
    for number in range(1, 7):
        rig.ddp(rig.inputs(number)).backward()
    assert rig.handle.budget().resting
    for number in (7, 8):
        rig.steps([number])
        optimizer.step()
    rig.check_books()


def test_a_step_that_is_skipped_as_the_residuals_come_to_rest_loses_nothing(ranks):
    ranks.run(skip_into_a_rest)


def choose_dense(rank, dtype):
    def probe():
        return Probe(dtypes=dict.fromkeys(SHAPES, dtype))

    assert gradwire.torch.attach(DistributedDataParallel(probe().to(rank.device))).budget().automatic
    log = logging.handlers.BufferingHandler(10)
    logging.getLogger("gradwire").addHandler(log)
    # With so much slack the most bits win, whatever the timings.
    rig = Rig(rank, probe(), SMALL_BUCKETS, "auto", slack=1e9)
    rig.steps(range(20))
    logging.getLogger("gradwire").removeHandler(log)
    lines = [record.getMessage() for record in log.buffer]
    assert [line.split(",")[0] for line in lines] == ['gradwire: bits="auto" chose dense'] * (rank.index == 0)
    assert from_all_ranks(rig.handle.budget()) == [rig.handle.budget()] * 3

    plain = DistributedDataParallel(probe().to(rank.device))
    plain(rig.inputs(20)).backward()
    sent = rig.handle.stats().bytes_sent
    (results,) = rig.steps([20])
    for name, parameter in plain.module.named_parameters():
        torch.testing.assert_close(
            results[name], parameter.grad.cpu(), rtol=0, atol=6 * torch.finfo(dtype).eps
        )
    ring_bytes = sum(each.nbytes for each in results.values()) * 2 * 2 / 3
    assert rig.handle.stats().bytes_sent - sent == pytest.approx(ring_bytes, rel=1e-3)

    resumed = Rig(rank, probe(), SMALL_BUCKETS, "auto")
    resumed.steps([0, 1])  # DDP makes its buckets anew, and the order of a dense sum follows them.
    resumed.handle.load_state_dict(rig.handle.state_dict())
    assert_equal(resumed.steps([21]), rig.steps([21]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_auto_is_the_default_and_its_dense_is_plain_ddp(ranks, dtype):
    ranks.run(choose_dense, dtype)
