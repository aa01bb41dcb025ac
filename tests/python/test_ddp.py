"""The hook under each of DDP's features."""

import copy
import gc
import inspect
import os
import random
import time

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from ddp_rig import (
    SMALL_BUCKETS,
    Probe,
    Rig,
    assert_equal,
    assert_same_on_all_ranks,
    mean_over_ranks,
    noise,
    rms,
)
from ranks import from_all_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradwire.torch


def train(rank, model, steps, **options):
    """Fits a linear map. Gives the last loss."""
    ddp = DistributedDataParallel(model, **SMALL_BUCKETS)
    if options:
        gradwire.torch.attach(ddp, **options)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.5)
    for step in range(steps):
        inputs = noise((64, 32), step, rank.index).to(rank.device)
        optimizer.zero_grad()
        loss = (ddp(inputs) - inputs.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def perceptron(rank, width=512):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, width), torch.nn.Tanh(), torch.nn.Linear(width, 32)]
    return torch.nn.Sequential(*layers).to(rank.device)


def dense_and_plain(rank):
    plain, dense = perceptron(rank), perceptron(rank)
    train(rank, plain, 3)
    train(rank, dense, 3, exchange="dense")
    torch.testing.assert_close(dense.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


def test_the_dense_exchange_equals_plain_ddp(ranks):
    ranks.run(dense_and_plain)


def learns(rank):
    model = perceptron(rank)
    first, plain = train(rank, perceptron(rank), 1), train(rank, perceptron(rank), 15)
    compressed = train(rank, model, 15, bits=1.0)
    assert compressed != plain and compressed < 1.5 * plain < first / 4, (first, plain, compressed)
    assert_same_on_all_ranks({name: value.cpu() for name, value in model.state_dict().items()})


def test_a_model_learns_and_its_replicas_stay_identical(ranks):
    ranks.run(learns)


def conserves(rank, ddp=None, **options):
    rig = Rig(rank, Probe().to(memory_format=torch.channels_last), ddp, **options)
    rig.steps(range(4))
    rig.check_books()
    assert rig.handle.stats().steps == 4
    return rig.handle.route().exchange


@pytest.mark.parametrize(
    "ddp",
    [
        {},  # One bucket, whose order the rebuild reverses.
        SMALL_BUCKETS,
        {**SMALL_BUCKETS, "gradient_as_bucket_view": True},
        {**SMALL_BUCKETS, "static_graph": True},
        {**SMALL_BUCKETS, "static_graph": True, "find_unused_parameters": True},
    ],
    ids=lambda ddp: "+".join(ddp) or "default",
)
def test_nothing_is_lost_when_buckets_are_rebuilt(ranks, ddp):
    assert ranks.run(conserves, ddp, exchange="sharded") == ["sharded"] * 3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_two_ranks_gather(ranks_of, device):
    assert ranks_of(2, device).run(conserves, SMALL_BUCKETS) == ["gather"] * 2


def in_two_nodes(rank):
    return conserves(rank, SMALL_BUCKETS, node=rank.index // 2, exchange="two-level")


def test_four_ranks_in_one_level_and_in_two(ranks_of):
    assert ranks_of(4).run(conserves, SMALL_BUCKETS) == ["sharded"] * 4
    assert ranks_of(4).run(in_two_nodes) == ["two-level"] * 4


def in_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if rank.index > 0:
        conserves(rank, {"process_group": group})


def test_a_subgroup_needs_no_other_rank(ranks):
    ranks.run(in_a_subgroup)


def over_gloo(rank):
    for exchange in ("gather", "sharded"):
        conserves(rank, {"process_group": dist.new_group(backend="gloo")}, exchange=exchange)


def test_gloo_takes_cuda_tensors(ranks_of):
    ranks_of(3, "cuda").run(over_gloo)


def accumulates(rank):
    rig = Rig(rank, ddp=SMALL_BUCKETS)
    for step in range(3):
        rig.model.zero_grad()
        first, second = rig.inputs((step, 0)), rig.inputs((step, 1))
        with rig.ddp.no_sync():
            rig.ddp(first).backward()
        rig.ddp(second).backward()
        rig.book_inputs(first)
        rig.book_inputs(second)
        rig.book_results()
    rig.check_books(most_owed=2 * 2**0.5)  # A step holds two gradients.
    assert rig.handle.stats().steps == 3


def test_no_sync_sends_the_sum_once(ranks):
    ranks.run(accumulates)


def joins(rank, ddp):
    rig = Rig(rank, ddp=ddp)
    without = ("a",) if ddp.get("find_unused_parameters") else ()
    with rig.ddp.join():
        rig.steps([0])
        for step in range(1, 2 + rank.index):
            rig.step(rig.inputs(step, without))
    rig.received = from_all_ranks(rig.received)[-1]  # Only the last rank to join saw every result.
    rig.check_books()
    assert rig.handle.stats().steps == 1 + rank.size

    with pytest.raises(RuntimeError, match="divide_by_initial_world_size"):
        rig.ddp.join(divide_by_initial_world_size=False)
        rig.steps([9])


@pytest.mark.parametrize("unused", [False, True])
def test_a_rank_that_has_joined_keeps_paying_its_residual(ranks, unused):
    ranks.run(joins, {**SMALL_BUCKETS, "find_unused_parameters": unused})


def leaves_unused(rank, ddp, set_to_none):
    rig = Rig(rank, ddp={**SMALL_BUCKETS, "find_unused_parameters": True, **ddp})
    rig.steps(range(2))
    owed = mean_over_ranks(rig.residuals())
    on_some_ranks = ("a",) if rank.index == 1 and not ddp.get("skip_all_reduce_unused_params") else ()
    for step, without in enumerate([("b", "c"), ("b", *on_some_ranks), ("a", "b")]):
        inputs = rig.inputs(2 + step, without)
        rig.model.zero_grad(set_to_none)
        rig.ddp(inputs).backward()
        rig.book_inputs(inputs)
        rig.book_results()
    if set_to_none:
        assert rig.model.b.grad is None
        torch.testing.assert_close(mean_over_ranks(rig.residuals())["b"], owed["b"], rtol=0, atol=1e-5)
    rig.check_books()
    rig.steps([5])
    rig.check_books()
    assert rig.handle.stats().steps == 6


@pytest.mark.parametrize(
    ("option", "set_to_none"),
    [
        (None, True),
        ("gradient_as_bucket_view", True),
        ("gradient_as_bucket_view", False),
        ("skip_all_reduce_unused_params", True),
    ],
)
def test_an_unused_parameter_loses_nothing(ranks, option, set_to_none):
    if option and option not in inspect.signature(DistributedDataParallel).parameters:
        pytest.skip(f"this PyTorch has no {option}")
    ranks.run(leaves_unused, {option: True} if option else {}, set_to_none)


def keeps_an_old_gradient(rank):
    rig = Rig(rank, ddp={"find_unused_parameters": True})
    (before,) = rig.steps([0])
    owed = mean_over_ranks(rig.residuals())["a"]
    rig.ddp(rig.inputs(1, without=("a",))).backward()
    assert_equal(rig.gradients()["a"], before["a"])
    torch.testing.assert_close(mean_over_ranks(rig.residuals())["a"], owed, rtol=0, atol=1e-5)


def test_the_old_gradient_of_an_unused_parameter_is_not_counted_again(ranks):
    ranks.run(keeps_an_old_gradient)


def never_uses(rank):
    earlier = Rig(rank)
    earlier.steps(range(2))
    rig = Rig(rank, ddp={**SMALL_BUCKETS, "static_graph": True})
    rig.handle.load_state_dict(earlier.handle.state_dict())
    owed = mean_over_ranks(rig.residuals())["b"]
    for step in range(4):
        rig.step(rig.inputs(step, without=("b",)))
    assert owed.any() and rig.model.b.grad is None
    torch.testing.assert_close(mean_over_ranks(rig.residuals())["b"], owed, rtol=0, atol=1e-5)


def test_a_parameter_that_a_static_graph_never_uses_keeps_its_residual(ranks):
    ranks.run(never_uses)


def mixes_types(rank):
    shapes = {"a": (96, 128), "b": (128, 96), "c": (9000,), "empty": (0,), "scalar": ()}
    rig = Rig(rank, Probe(shapes, {"a": torch.bfloat16, "b": torch.float16}))
    rig.steps(range(3))
    rig.check_books(tolerance=2**-8)  # Results are rounded to their own type.
    residual = rig.handle.residual("a")
    assert not torch.equal(residual, residual.bfloat16().float())
    ring = 2 * (rank.size - 1) / rank.size * sum(each.nbytes for each in rig.parameters.values())
    saved = rig.handle.metrics()["gradwire/own_type_bytes_saved"]
    assert saved == pytest.approx(3 * ring - rig.handle.stats().bytes_sent, abs=1)


def test_mixed_types_keep_float32_residuals(ranks):
    ranks.run(mixes_types)


class TiedAndSparse(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 96, sparse=True)
        self.first, self.second = torch.nn.Linear(96, 96), torch.nn.Linear(96, 96)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, tokens):
        return self.second(self.first(self.table(tokens)).tanh()).square().sum()


def tied_and_sparse(rank):
    torch.manual_seed(0)
    model = TiedAndSparse()
    alone = copy.deepcopy(model)
    ddp = DistributedDataParallel(model)
    handle = gradwire.torch.attach(ddp, 1.0)
    for step in range(3):
        tokens = torch.tensor([step, rank.index, 7])
        ddp(tokens).backward()
        alone(tokens).backward()
        if step == 0:
            owed = mean_over_ranks({"tied": handle.residual("first.weight")})["tied"]
            mean = mean_over_ranks({"tied": alone.first.weight.grad})["tied"]
            torch.testing.assert_close(model.first.weight.grad + owed, mean, rtol=0, atol=1e-5)
    mean = mean_over_ranks({"table": alone.table.weight.grad.to_dense()})["table"]
    assert model.table.weight.grad.is_sparse
    torch.testing.assert_close(model.table.weight.grad.to_dense(), mean.float())
    with pytest.raises(KeyError, match=r"second\.weight"):
        handle.residual("second.weight")


def test_tied_frozen_and_sparse_parameters(ranks_of):
    ranks_of(3).run(tied_and_sparse)  # NCCL has no sparse all-reduce.


class Checkpointed(Probe):
    def forward(self, inputs):
        total = torch.zeros((), device=self.a.device, requires_grad=True)
        for name, value in inputs.items():
            total = checkpoint(self.add_term, total, name, value, use_reentrant=True)
        return total

    def add_term(self, total, name, value):
        return total + (getattr(self, name) * value).sum()


def recomputes(rank):
    rig = Rig(rank, Checkpointed(), SMALL_BUCKETS)
    rig.steps(range(3))
    rig.check_books()
    assert rig.handle.stats().steps == 3


def test_reentrant_checkpoints_make_one_step(ranks):
    ranks.run(recomputes)


def compiles(rank):
    model = perceptron(rank, width=8192)  # Each weight fills a bucket, so the compiler splits the graph.
    alone = copy.deepcopy(model)
    compiled = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend="aot_eager")
    handle = gradwire.torch.attach(compiled, 1.0)
    received = 0
    for step in range(3):
        inputs = noise((8, 32), step, rank.index).to(rank.device)
        model.zero_grad()
        compiled(inputs).sum().backward()
        alone(inputs).sum().backward()
        received += model[0].weight.grad.cpu()
    means = mean_over_ranks({"given": alone[0].weight.grad.cpu(), "owed": handle.residual("0.weight")})
    assert means["owed"].any()
    assert rms(means["given"] - received - means["owed"]) < 1e-5 * rms(means["given"])


def test_a_compiled_model(ranks):
    ranks.run(compiles)


def with_jitter(rank, steps):
    shapes = {f"p{index}": (3000 + index,) for index in range(8)}
    rig = Rig(rank, Probe(shapes), {"bucket_cap_mb": 0.005, "find_unused_parameters": True})
    assert len(rig.ddp.reducer._get_zeros_like_grad_buckets()) == 8
    chance, sums = random.Random(rank.index), []

    def dawdle(_):
        time.sleep(chance.choice([0, 0, 0.002]))

    def reduce_own(_):
        sums.append(torch.ones(1, device=rank.device))
        dist.all_reduce(sums[-1])

    for parameter in rig.parameters.values():
        parameter.register_hook(dawdle)
    rig.model.p4.register_hook(reduce_own)
    for step in range(steps):
        # With p0 used on every rank, DDP's own all-reduce comes after the test's on all of them.
        inputs = rig.inputs(step, without=[chance.choice(["p1", "p2", "p3"])])
        if step % 5 < 2:  # Empty messages, and full ones.
            inputs = {name: torch.full_like(value, step % 5) for name, value in inputs.items()}
        rig.step(inputs)
    rig.check_books()
    assert torch.cat(sums).tolist() == [rank.size] * steps


def test_many_buckets_with_jitter_and_other_collectives(ranks):
    steps = int(os.environ.get("GRADWIRE_DDP_STEPS", 15 if ranks.device == "cpu" else 5))
    ranks.run(with_jitter, steps, deadline=120 + steps)


def runs_ahead(rank, folder):
    """Rank 0 leaves all of its hooks before the others begin backward. On the GPU it leaves backward too."""
    gc.collect()  # Freeing an earlier test's Sharer would wait for the GPU.
    rig = Rig(rank, ddp=SMALL_BUCKETS)
    for step in range(4):
        inputs, flag = rig.inputs(step), folder / str(step)
        rig.model.zero_grad()
        last = torch.zeros((), device=rank.device, requires_grad=True).clone()  # Its turn comes last.
        loss = rig.ddp(inputs) + last
        if rank.index == 0 and rank.device == "cpu":
            last.register_hook(lambda _, flag=flag: flag.touch())
        end = time.monotonic() + 20
        while step == 3 and rank.index > 0 and not flag.exists():  # Before that, buckets shake hands.
            assert time.monotonic() < end, "rank 0 waits for its peers"
            time.sleep(0.01)
        loss.backward()
        flag.touch()
        rig.book_inputs(inputs)
        rig.book_results()
    rig.check_books()


def test_the_hook_does_not_wait_for_peers(ranks, tmp_path):
    ranks.run(runs_ahead, tmp_path)


def on_a_side_stream(rank):
    expected = Rig(rank, ddp=SMALL_BUCKETS).steps(range(3))
    with torch.cuda.stream(torch.cuda.Stream()):
        rig = Rig(rank, ddp=SMALL_BUCKETS)
        for parameter in rig.parameters.values():
            parameter.register_hook(lambda _: torch.cuda._sleep(10_000_000))
        assert_equal(rig.steps(range(3)), expected)


def with_sync_batch_norm(rank):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, 512), torch.nn.SyncBatchNorm(512), torch.nn.Linear(512, 32)]
    model = torch.nn.Sequential(*layers).to(rank.device)
    plain, first = train(rank, copy.deepcopy(model), 4), train(rank, copy.deepcopy(model), 1)
    compressed = train(rank, model, 4, bits=4.0)
    assert abs(compressed - plain) < abs(first - plain) / 4, (first, plain, compressed)
    assert_same_on_all_ranks({name: value.cpu() for name, value in model.state_dict().items()})


@pytest.mark.parametrize("body", [on_a_side_stream, with_sync_batch_norm])
def test_cuda(ranks_of, body):
    ranks_of(3, "cuda").run(body)
