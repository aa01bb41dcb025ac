"""FSDP2 on its usual mesh, against FSDP's own all-reduce."""

import time
import weakref
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from ddp_rig import Probe, assert_same_on_all_ranks, mean_over_ranks, noise, rms, warnings_of
from fsdp_rig import mesh_of, sharded, shards_of, train
from fsdp_settings import Setting, Sums, TensorParallel, subclasses
from ranks import is_freed
from small_model import inputs, loss_of, network
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradwire.torch.fsdp
from gradwire import Error
from gradwire.torch import attach
from gradwire.torch._process_group import Gloo


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(params=[4, 6], ids=["2x2", "3x2"])
def meshes(request, ranks_of, device):
    return ranks_of(request.param, device)


@pytest.fixture
def ranks(ranks_of, device):
    return ranks_of(4, device)


SETTINGS = [pytest.param(kind, id=kind.__name__) for kind in subclasses(Setting)]


def follows_fsdp(rank, kind):
    reference, dense, budget = kind(rank), kind(rank), kind(rank)
    handles = attach(dense.model, exchange="dense"), attach(budget.model, bits="dense")
    for step in range(3):
        expected = reference.gradients(step)
        for setting in (dense, budget):
            for name, found in setting.gradients(step).items():
                assert (found is None) == (expected[name] is None), name
                if found is not None:
                    assert found.dtype == expected[name].dtype
                    wanted = shards_of([expected[name]])
                    assert (shards_of([found]) - wanted).norm() <= 4 * kind.epsilon * wanted.norm(), (
                        name,
                        step,
                    )
    assert [handle.stats().steps for handle in handles] == [3 * kind.steps_a_pass] * 2


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize(  # Six ranks that take turns on one GPU would need minutes.
    ("device", "size"), [("cpu", 4), ("cpu", 6), ("cuda", 4)], ids=["cpu-2x2", "cpu-3x2", "cuda-2x2"]
)
def test_gradients_are_those_of_fsdps_own_all_reduce(ranks_of, device, size, kind):
    if not kind.is_there:
        pytest.skip("this PyTorch's FSDP lacks the feature")
    ranks_of(size, device).run(follows_fsdp, kind)


def conserves(rank, sums):
    shapes = {"a": (129, 192), "b": (192, 128), "one": (1, 8192)}
    model = Probe(shapes).to(rank.device)
    fully_shard(model, mesh=mesh_of(rank))
    if sums:
        model.set_force_sum_reduction_for_comms(True)
        model.set_gradient_divide_factor(8.0)
    handle = attach(model, bits=1.0)
    given, received = dict.fromkeys(shapes, 0), dict.fromkeys(shapes, 0)
    for step in range(6):
        values = {
            name: noise(shapes[name], name, step, rank.index) for name in shapes if (name, step) != ("b", 2)
        }
        model.zero_grad()
        model({name: value.to(rank.device) for name, value in values.items()}).backward()
        for name, value in values.items():
            given[name] += value.double()
            received[name] += getattr(model, name).grad.to_local().cpu().double()
        handle.applied(1)
    replicas = mesh_of(rank).get_group("replicate")
    assert_same_on_all_ranks(received, replicas)
    owed = mean_over_ranks({name: handle.residual(name) for name in shapes}, replicas)
    for name, mean in mean_over_ranks(given).items():
        shard = mean.tensor_split([(len(mean) + 1) // 2])[rank.index % 2] * (rank.size / 8 if sums else 1)
        assert (shard - received[name] - owed[name]).norm() <= 1e-5 * shard.norm(), name
    assert 0.01 < rms(owed["a"]) < 2
    stats = handle.stats()
    assert 0 < stats.bytes_sent < stats.dense_bytes / 10
    assert handle.route().shaped and handle.health().tensors["a"].gradient_norm > 0


@pytest.mark.parametrize("sums", [False, True], ids=["mean", "divide_factor"])
def test_at_1_bit_nothing_is_lost_and_replicas_get_the_same_bits(meshes, sums):
    if sums and not Sums.is_there:
        pytest.skip("this PyTorch's FSDP lacks the feature")
    meshes.run(conserves, sums)


def keeps_copies_equal(rank):
    setting, handles = TensorParallel(rank), []
    notices = warnings_of(lambda: handles.append(attach(setting.model, bits=1.0)))
    assert rank.index > 0 or "body.0.weight" in notices[0]
    handles[0].set_bits(1 + rank.index % 2)  # The two Sharers would then round differently.
    for step in range(3):
        gradients = setting.gradients(step)
        assert_same_on_all_ranks(shards_of(gradients[name] for name in ["body.0.weight", "body.4.bias"]))
    assert handles[0].residual("body.2.weight").any()


def test_the_copies_that_tensor_parallelism_keeps_stay_equal(ranks):
    ranks.run(keeps_copies_equal)


def chooses_and_sets_the_budget(rank):
    model, reference = sharded(rank), sharded(rank)
    handle = attach(model, slack=1000)
    for step in range(30):
        train(rank, model, [step])
        if not handle.budget().measuring:
            break
    assert (handle.budget().automatic, handle.budget().bits) == (True, "dense")
    assert_same_on_all_ranks(shards_of(model.parameters()), mesh_of(rank).get_group("replicate"))
    reference.load_state_dict(model.state_dict())
    train(rank, model, range(2))
    train(rank, reference, range(2))
    torch.testing.assert_close(shards_of(model.parameters()), shards_of(reference.parameters()))
    handle.set_bits("dense")
    handle.set_bits(2, ["2.weight"])
    assert [handle.budget().tensors[name] for name in ["2.weight", "0.weight"]] == [2, "dense"]


def test_the_budget_is_chosen_by_default_and_may_be_set(ranks):
    ranks.run(chooses_and_sets_the_budget)


def chooses_alike(rank):
    """Only the second shard's link is slow, so by themselves the first would go dense, and the second not."""
    swap = Gloo._swap

    def slow_swap(link, inputs, outputs):
        time.sleep(rank.index % 2 * 1e-6 * sum(each.nbytes for each in outputs))
        swap(link, inputs, outputs)

    model, budgets = sharded(rank), []
    with mock.patch.object(Gloo, "_swap", slow_swap), mock.patch("gradwire._sharer._LOG") as log:
        handle = attach(model)
        while handle.budget().measuring:
            train(rank, model, [len(budgets)])
            budgets.append(handle.budget().bits)
    return budgets, handle.budget().reason, log.warning.call_count


def test_all_shards_choose_the_same_bits_and_one_rank_says_so(ranks_of):
    budgets, reasons, lines = zip(*ranks_of(4).run(chooses_alike), strict=True)
    assert all(each == budgets[0] for each in budgets) and len(set(reasons)) == 1
    assert lines == (1, 0, 0, 0)


def starts_on_the_meta_device(rank):
    twin = sharded(rank)
    with torch.device("meta"):
        model = network()
    model[0].bias.requires_grad_(False)
    for module in (model[2], model):
        fully_shard(module, mesh=mesh_of(rank))
    for each in (model, twin):
        attach(each, bits=1.0)
    model.to_empty(device=rank.device).load_state_dict(twin.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(rank, model, [0])
    loss_of(model, inputs(rank, 9)).backward()  # This pass is discarded.
    optimizer.zero_grad()
    train(rank, model, [1])
    train(rank, twin, [0, 1])
    assert torch.equal(shards_of(model.parameters()), shards_of(twin.parameters()))


def test_attach_may_come_before_the_weights_exist(ranks):
    ranks.run(starts_on_the_meta_device)


def has_replaced_parameters(rank):
    model = sharded(rank)
    model[2].weight = torch.nn.Parameter(model[2].weight.detach(), requires_grad=False)
    assert "2.weight" not in attach(model).budget().tensors


def test_a_parameter_that_a_loader_has_replaced_may_be_frozen(ranks):
    ranks.run(has_replaced_parameters)


def lets_go(rank):
    model = sharded(rank)
    handle = attach(model, bits=1.0)
    train(rank, model, [0])
    module, sharer = weakref.ref(model), weakref.ref(handle._sharer)
    del model
    assert is_freed(lambda: module() is None)
    assert handle.stats().steps == 1
    del handle
    assert is_freed(lambda: sharer() is None)


def test_the_handle_keeps_no_model_alive_and_both_free_the_residuals(ranks):
    ranks.run(lets_go)


def has_no_replicas(rank):
    for mesh in (mesh_of(rank, (4,), ("shard",)), mesh_of(rank, (1, 4))):
        with pytest.raises(ValueError, match=r'across 2 nodes.*init_device_mesh\("\w+", \(2, 2\)'):
            attach(sharded(rank, mesh=mesh), node=rank.index // 2)
        model, reference = sharded(rank, mesh=mesh), sharded(rank, mesh=mesh)
        notices = warnings_of(lambda model=model: attach(model))
        assert ["nothing is sent" in each for each in notices] == [True] * (rank.index == 0)
        train(rank, model, range(2))
        train(rank, reference, range(2))
        assert torch.equal(shards_of(model.parameters()), shards_of(reference.parameters()))
    notices = warnings_of(lambda: attach(sharded(rank), node=rank.index % 2))
    assert rank.index > 0 or "the shards span the nodes" in notices[0]


def test_a_mesh_without_replicas_is_an_error_across_nodes_and_a_warning_on_one(ranks):
    ranks.run(has_no_replicas)


def misuse(rank):
    with pytest.raises(TypeError, match="FSDP1"):
        attach(FullyShardedDataParallel(network(), device_id=torch.device(rank.device)))
    with pytest.raises(ValueError, match="no parameter requires a gradient"):
        attach(sharded(rank).requires_grad_(False))
    with pytest.raises(ValueError, match="float64"):
        attach(fully_shard(network().to(rank.device).double(), mesh=mesh_of(rank)))
    model = sharded(rank)
    with pytest.raises(Error, match="bits"):
        attach(model, bits=99)
    handle = attach(model)
    with pytest.raises(RuntimeError, match="already"):
        attach(model)
    with pytest.raises(TypeError, match=r"torch\.distributed\.checkpoint"):
        handle.save("unused")

    model = sharded(rank)
    attach(model[2])
    with pytest.raises(RuntimeError, match="outermost module"):
        train(rank, model, [0])

    model = fully_shard(network().to(rank.device).bfloat16(), mesh=mesh_of(rank))
    attach(model)
    with pytest.raises(RuntimeError, match="set the model's types before attach"):
        train(rank, model.float(), [0])


def test_what_would_be_wrong_is_refused(ranks):
    ranks.run(misuse)


def inside_a_node(rank, seed=0, **options):
    return sharded(rank, seed, mesh_of(rank)["shard"], **options)


def averages_over_a_given_group(rank):
    group = mesh_of(rank).get_group("replicate")
    reference, model = sharded(rank), inside_a_node(rank, seed=rank.index // 2)
    handle = gradwire.torch.fsdp.attach(model, group, exchange="dense")
    for step in range(3):
        if step > 0 and Sums.is_there:
            for each in (reference[2], model[2]):
                each.set_force_sum_reduction_for_comms(True)
                each.set_gradient_divide_factor(3.0)
        train(rank, model, [step])
        train(rank, reference, [step])
    torch.testing.assert_close(shards_of(model.parameters()), shards_of(reference.parameters()))
    stats = handle.stats()
    assert {name: each.steps for name, each in stats.items()} == {"the root module": 3, "2": 3}
    sent = 4 * 3 * sum(each.grad.to_local().numel() for each in model.parameters() if each.requires_grad)
    assert sum(each.dense_bytes for each in stats.values()) == sent
    assert stats["2"].dense_bytes > 3 * stats["the root module"].dense_bytes

    with pytest.raises(TypeError, match="not sharded"):
        gradwire.torch.fsdp.attach(network(), group)
    with pytest.raises(ValueError, match=r"call gradwire\.torch\.attach"):
        gradwire.torch.fsdp.attach(sharded(rank), group)
    with pytest.raises(ValueError, match="different shards"):
        gradwire.torch.fsdp.attach(inside_a_node(rank), dist.group.WORLD)
    with pytest.raises(RuntimeError, match="already"):
        gradwire.torch.fsdp.attach(model, group)
    partly = network().to(rank.device)
    fully_shard(partly[2], mesh=mesh_of(rank)["shard"])
    with pytest.raises(ValueError, match=r"does not manage .*0\.weight"):
        gradwire.torch.fsdp.attach(partly, group)


def test_a_mesh_inside_the_node_may_be_given_a_group_of_replicas(ranks):
    ranks.run(averages_over_a_given_group)
