"""What attach refuses or warns of, and what it counts."""

import copy

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from ddp_rig import SHAPES, SMALL_BUCKETS, Probe, Rig, warnings_of
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.torch import attach


def refuses(rank):
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        attach(Probe())
    with pytest.raises(ValueError, match=r"b is torch\.float64"):
        attach(DistributedDataParallel(Probe(dtypes={"b": torch.float64})))
    with pytest.raises(ValueError, match="sparse"):
        attach(DistributedDataParallel(torch.nn.Embedding(4, 4, sparse=True)))

    model = Probe()
    delayed = {"delay_all_reduce_named_params": [("a", model.a)], "param_to_hook_all_reduce": model.b}
    with pytest.raises(ValueError, match="delay_all_reduce_named_params"):
        attach(DistributedDataParallel(model, **delayed))

    ddp = DistributedDataParallel(Probe())
    ddp.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="allreduce_hook"):
        attach(ddp)

    ddp = DistributedDataParallel(Probe())
    ddp.module.a.requires_grad_(False)
    with pytest.raises(ValueError, match="3 parameters require a gradient, but 4"):
        attach(ddp)
    ddp.module.a.requires_grad_(True)
    with pytest.raises(ValueError, match="reduce-scatter"):
        attach(ddp, exchange="reduce-scatter")
    with pytest.raises(gradwire.Error, match="exchange must be one of"):
        attach(ddp, exchange=None)
    with pytest.raises(TypeError, match="GradScaler"):
        attach(ddp, scaler=1024.0)
    with pytest.raises(gradwire.Error, match="bits"):
        attach(ddp, bits=100)
    attach(ddp)
    with pytest.raises(ValueError, match="hook already"):
        attach(ddp)
    with pytest.raises(TypeError, match=r"\.module"):
        copy.deepcopy(ddp)

    rig = Rig(rank)
    rig.ddp._update_process_group(dist.new_group())
    with pytest.raises(RuntimeError, match="process group"):
        rig.steps([0])


def test_what_would_not_work_is_refused(ranks_of):
    ranks_of(3).run(refuses)


def refuses_the_python_reducer(_):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp = DistributedDataParallel(Probe())
    with pytest.raises(ValueError, match="python_reducer"):
        attach(ddp)


def test_the_python_reducer_is_refused(ranks_of):
    alone = ranks_of(1)
    alone.run(refuses_the_python_reducer)
    alone.close()  # That reducer changes the compiler's settings for good.


def disagrees(rank):
    with pytest.raises(gradwire.Error, match="bits"):
        Rig(rank, bits=2.0 if rank.index == 2 else 1.0)
    scaler = torch.amp.GradScaler(rank.device.split(":")[0], enabled=rank.index == 1)
    with pytest.raises(gradwire.Error, match="scale"):
        Rig(rank, scaler=scaler)


def test_all_ranks_learn_of_differing_options(ranks):
    ranks.run(disagrees)


def notices(rank, shapes, **options):
    return warnings_of(lambda: Rig(rank, Probe(shapes), **options).steps([0]))


def test_rank_0_says_when_compression_does_not_pay(ranks_of):
    three, tiny = ranks_of(3), {"bias": (100,)}
    assert three.run(notices, SHAPES) == [[], [], []]
    assert three.run(notices, tiny, exchange="dense") == [[], [], []]
    (notice,), *others = three.run(notices, tiny)
    assert "travel as float32" in notice and others == [[], []]
    assert "PyTorch sends 533" in three.run(notices, tiny, exchange="gather")[0][0]
    assert "only one rank" in ranks_of(1).run(notices, SHAPES)[0][0]


def counts_bytes(rank, exchange):
    rig = Rig(rank, ddp=SMALL_BUCKETS, exchange=exchange)
    rig.steps(range(2))
    before, sizes, send = rig.handle.stats(), [], dist.ProcessGroupGloo.send
    dist.ProcessGroupGloo.send = lambda self, tensors, *rest: (
        sizes.append(tensors[0].nbytes) or send(self, tensors, *rest)
    )
    try:
        rig.steps([2])
    finally:
        del dist.ProcessGroupGloo.send
    after = rig.handle.stats()
    assert after.bytes_sent - before.bytes_sent == sum(sizes)
    assert 0 < 4 * sum(sizes) < after.dense_bytes - before.dense_bytes


@pytest.mark.parametrize("exchange", ["gather", "sharded"])
def test_stats_count_the_bytes_that_gloo_is_given(ranks_of, exchange):
    ranks_of(3).run(counts_bytes, exchange)
