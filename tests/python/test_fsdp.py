"""FSDP2 on two nodes of two ranks."""

import functools

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from frameworks import require_fsdp_hook
from ranks import from_all_ranks
from small_model import all_equal, inputs, loss_of, network, through_a_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

from gradwire import Error
from gradwire.torch.fsdp import attach


@pytest.fixture(params=["cpu", "cuda"])
def ranks(request, ranks_of):
    require_fsdp_hook()
    return ranks_of(4, request.param)


@functools.cache
def mesh_of(rank):
    return init_device_mesh(torch.device(rank.device).type, (2, 2), mesh_dim_names=("across", "inside"))


def across(rank):
    return mesh_of(rank).get_group("across")


def sharded(rank, seed=0, mesh=None, **options):
    model = network(seed).to(rank.device)
    model[0].bias.requires_grad_(False)
    for module in (model[2], model):
        fully_shard(module, mesh=mesh_of(rank)["inside"] if mesh is None else mesh, **options)
    return model


def shards_of(tensors):
    return torch.cat([each.detach().to_local().cpu().flatten() for each in tensors if each is not None])


def train(rank, model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step)).backward()
        optimizer.step()


def follow_hybrid_sharding(rank, dtype, options, tolerance):
    policy = MixedPrecisionPolicy(param_dtype=dtype)
    reference = sharded(rank, mesh=mesh_of(rank), mp_policy=policy)
    model = sharded(rank, seed=rank.index // 2, mp_policy=policy)
    handle = attach(model, across(rank), **options)
    assert torch.equal(shards_of(model.parameters()), shards_of(reference.parameters()))

    for each in (reference, model):
        for step in range(8):
            each.set_requires_gradient_sync(step != 0)
            loss_of(each, inputs(rank, step)).backward()
    expected, found = (shards_of(p.grad for p in each.parameters()) for each in (reference, model))
    assert (found - expected).norm() < tolerance * expected.norm()
    stats = handle.stats()
    assert {name: each.steps for name, each in stats.items()} == {"the root module": 7, "2": 7}
    return found, stats["2"].bytes_sent / 7


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance", "most_bits"),
    [(torch.float32, {"exchange": "dense"}, 1e-6, 33), (torch.bfloat16, {}, 0.3, 1.25)],
)
def test_gradients_are_those_of_pytorchs_hybrid_sharding(ranks, dtype, options, tolerance, most_bits):
    if ranks.device == "cpu" and torch.__version__.startswith("2.7."):
        pytest.skip("this PyTorch's own hybrid sharding does not run on gloo")
    gradients, sent = zip(*ranks.run(follow_hybrid_sharding, dtype, options, tolerance), strict=True)
    assert all_equal(gradients[0::2]) and all_equal(gradients[1::2])
    assert 0 < 8 * max(sent) < most_bits * 128 * 256


def resume(rank):
    model = sharded(rank)
    handle = attach(model, across(rank))
    train(rank, model, range(2))
    state = through_a_file(handle.state_dict())
    resumed = sharded(rank, seed=1)
    second = attach(resumed, across(rank))
    resumed.load_state_dict(model.state_dict())
    with pytest.raises(Error, match="shard"):
        second.load_state_dict(from_all_ranks(state)[rank.index ^ 1])
    with pytest.raises(ValueError, match="differ in these sharded modules"):
        second.load_state_dict({"2": state["2"]})
    wide, tall = (
        attach(fully_shard(torch.nn.Linear(*sizes, bias=False), mesh=mesh_of(rank)["inside"]), across(rank))
        for sizes in [(128, 64), (64, 128)]
    )
    with pytest.raises(Error, match=r"weight\[(64x128|128x64)\]"):
        tall.load_state_dict(wide.state_dict())
    second.load_state_dict(state)
    for each in (model, resumed):
        train(rank, each, range(2, 4))
    assert torch.equal(shards_of(model.parameters()), shards_of(resumed.parameters()))


def test_each_ranks_state_comes_back(ranks):
    ranks.run(resume)


def misuse(rank):
    group = across(rank)
    with pytest.raises(TypeError, match="not sharded"):
        attach(network(), group)
    with pytest.raises(TypeError, match="FSDP1"):
        attach(FullyShardedDataParallel(network(), device_id=torch.device(rank.device)), group)
    with pytest.raises(ValueError, match="whole gradients across nodes"):
        attach(sharded(rank, mesh=mesh_of(rank)), group)
    partly = network().to(rank.device)
    fully_shard(partly[2], mesh=mesh_of(rank)["inside"])
    with pytest.raises(ValueError, match=r"does not manage .*0\.weight"):
        attach(partly, group)

    model = sharded(rank)
    with pytest.raises(ValueError, match="different shards"):
        attach(model, dist.group.WORLD)
    with pytest.raises(TypeError, match="scaler is not supported"):
        attach(model, group, scaler=object())
    attach(model, group)
    with pytest.raises(RuntimeError, match="hook already"):
        attach(model, group)

    model = network().to(rank.device)
    model.unused = torch.nn.Parameter(torch.zeros(4, device=rank.device))
    attach(fully_shard(model, mesh=mesh_of(rank)["inside"]), group)
    with pytest.raises(RuntimeError, match="got no gradient"):
        train(rank, model, [0])


def test_what_would_be_wrong_or_inactive_is_refused(ranks):
    ranks.run(misuse)


def lacks_the_hook(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPModule, "set_all_reduce_hook", raising=False)
        with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.7"):
            attach(sharded(rank), across(rank))


def test_a_pytorch_without_the_hook_is_refused(ranks_of):
    ranks_of(4).run(lacks_the_hook)
