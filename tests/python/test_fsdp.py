"""FSDP2 on two nodes of two ranks."""

import functools

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ddp_rig import Probe, noise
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


def gradients_of(rank, model, step):
    model.zero_grad()
    loss_of(model, inputs(rank, step)).backward()
    return shards_of(parameter.grad for parameter in model.parameters())


def divide_like_hybrid_sharding(rank, reduce_dtype):
    policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    reference, model = sharded(rank, mesh=mesh_of(rank), mp_policy=policy), sharded(rank, mp_policy=policy)
    attach(model, across(rank), exchange="dense")
    for step, factor in enumerate([None, 1.0, 2.0, 3.0, 4.0]):
        for each in (reference, model):
            for module in (each, each[2]):
                # gloo cannot multiply within a reduction.
                module.set_force_sum_reduction_for_comms(rank.device == "cpu" or factor == 3)
            if factor is not None:
                each[2].set_gradient_divide_factor(factor)  # The root module goes on averaging.
        expected, found = gradients_of(rank, reference, step), gradients_of(rank, model, step)
        assert (found - expected).norm() < 8 * torch.finfo(reduce_dtype).eps * expected.norm(), factor


@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.float16], ids=str)
def test_a_divide_factor_means_what_it_does_under_hybrid_sharding(ranks, reduce_dtype):
    if not hasattr(FSDPModule, "set_force_sum_reduction_for_comms"):
        pytest.skip("this PyTorch's FSDP cannot be made to sum")
    ranks.run(divide_like_hybrid_sharding, reduce_dtype)


def mix_gradient_types(rank):
    """The gradients of the three parameters differ so much in size that a step size suits only one."""
    scales = {"first": 1e-3, "second": 1e3, "third": 1.0}
    shapes = {"first": (64, 96), "second": (64, 256), "third": (64, 128)}
    given = {name: scales[name] * noise(shape, name).to(rank.device) for name, shape in shapes.items()}
    model = Probe(shapes).to(rank.device)
    model.second.grad_dtype = torch.bfloat16
    fully_shard(model, mesh=mesh_of(rank)["inside"])
    attach(model, across(rank), bits=8)
    model(given).backward()
    for name, parameter in model.named_parameters():
        expected = given[name].chunk(2)[rank.index % 2]
        assert (parameter.grad.to_local() - expected).norm() < 0.2 * expected.norm(), name


def test_parameters_of_several_gradient_types_keep_their_own_step_sizes(ranks):
    if torch.__version__ < "2.16":
        pytest.skip("this PyTorch's FSDP has one gradient type for each module")
    ranks.run(mix_gradient_types)


def resume_from_a_distributed_checkpoint(rank, folder):
    model, resumed = sharded(rank), sharded(rank, seed=1)
    handle, second = attach(model, across(rank)), attach(resumed, across(rank))
    train(rank, model, range(2))
    dcp.save({"model": model, "gradwire": handle}, checkpoint_id=folder)
    dcp.load({"model": resumed, "gradwire": second}, checkpoint_id=folder)
    for each in (model, resumed):
        train(rank, each, range(2, 4))
    assert torch.equal(shards_of(model.parameters()), shards_of(resumed.parameters()))


def test_a_distributed_checkpoint_keeps_the_state_of_every_shard(ranks, tmp_path):
    ranks.run(resume_from_a_distributed_checkpoint, tmp_path)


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


def change_the_budget(rank):
    model, reference = sharded(rank), sharded(rank, mesh=mesh_of(rank))
    handle = attach(model, across(rank), bits="auto")
    handle.set_bits("dense")
    for each in (model, reference):
        train(rank, each, range(2))
    torch.testing.assert_close(shards_of(model.parameters()), shards_of(reference.parameters()))
    handle.set_bits(2, ["2.weight"])
    bits = {name: each for budget in handle.budget().values() for name, each in budget.tensors.items()}
    assert (bits["2.weight"], bits["0.weight"]) == (2, "dense")


def test_the_budget_is_set_for_all_modules_or_by_name(ranks):
    ranks.run(change_the_budget)
