"""A sharded model's residuals, saved and loaded on the same mesh and on others."""

import math
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ddp_rig import Probe, assert_equal, mean_over_ranks, noise
from fsdp_rig import mean_residuals, mesh_of, sharded, shards_of, train
from ranks import from_all_ranks
from small_model import inputs, loss_of, network, through_a_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch.fsdp
from gradwire import Error
from gradwire.torch import attach
from gradwire.torch._frameworks import load_folder
from gradwire.torch._state_file import blank_file

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(params=["cpu", "cuda"])
def ranks(request, ranks_of):
    return ranks_of(4, request.param)


def attached(rank, seed=0, packs=None, **options):
    model = sharded(rank, seed, **options)
    return model, attach(model, bits=1.0, pack_residuals=packs)


def assert_same_means(found, expected):
    assert found.keys() == expected.keys() and any(each.any() for each in expected.values())
    for name, mean in expected.items():
        assert (found[name] - mean).norm() <= 1e-5 * mean.norm(), name


def resumes_exactly(rank, folder, is_asynchronous):
    (model, handle), (resumed, second) = (attached(rank, seed, packs=is_asynchronous) for seed in (0, 1))
    train(rank, model, range(2))
    state = {"model": model, "gradwire": handle}
    if is_asynchronous:
        saving = dcp.async_save(state, checkpoint_id=folder, process_group=dist.new_group(backend="gloo"))
        train(rank, model, range(2, 4))
        saving.result()
    else:
        dcp.save(state, checkpoint_id=folder)
        train(rank, model, range(2, 4))
    dcp.load({"model": resumed, "gradwire": second}, checkpoint_id=folder)
    train(rank, resumed, range(2, 4))
    assert torch.equal(shards_of(model.parameters()), shards_of(resumed.parameters()))


@pytest.mark.parametrize("is_asynchronous", [False, True], ids=["save", "async_save_packed"])
def test_a_resume_on_the_same_mesh_is_exact(ranks, tmp_path, is_asynchronous):
    ranks.run(resumes_exactly, tmp_path, is_asynchronous)


def resumes_on_a_mesh_without_replicas(rank, folder):
    models = [sample_model(rank, mesh_of(rank)["shard"]) for _ in range(2)]
    first, second = (
        gradwire.torch.fsdp.attach(each, mesh_of(rank).get_group("replicate")) for each in models
    )
    models[0](sample_inputs(rank)).backward()
    dcp.save({"gradwire": first}, checkpoint_id=folder)
    dcp.load({"gradwire": second}, checkpoint_id=folder)
    saved, loaded = first.state_dict(), second.state_dict()
    assert len(saved) > 1 and saved.keys() == first.stats().keys()
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert first.residual("first.weight").any()


def test_the_state_of_a_mesh_without_replicas_is_by_module_and_every_rank_s_is_kept(ranks, tmp_path):
    ranks.run(resumes_on_a_mesh_without_replicas, tmp_path)


def by_columns(parameter):
    return Shard(1) if parameter.shape == (255, 64) else None


def passes_through(rank, source, target, shape, placement=None):
    """Gives the mean residuals as they were loaded, and as they were saved a step later."""
    model, handle = attached(rank, mesh=mesh_of(rank, shape), shard_placement_fn=placement)
    state = {"model": model, "gradwire": handle}
    if source:
        dcp.load(state, checkpoint_id=source)
    loaded = mean_residuals(model, handle)
    if target:
        train(rank, model, [0])
        dcp.save(state, checkpoint_id=target)
    return loaded, mean_residuals(model, handle)


def test_another_mesh_keeps_the_mean_residual(ranks, ranks_of, tmp_path):
    source, saved = None, None
    for number, (shape, placement) in enumerate(
        [((2, 2), None), ((2, 3), None), ((3, 2), by_columns), ((4, 1), None), ((1, 4), None)]
    ):
        target = tmp_path / str(number) if shape[0] > 1 else None
        pool = ranks_of(shape[0] * shape[1], ranks.device)
        loaded, after_a_step = pool.run(passes_through, source, target, shape, placement)[0]
        if saved:
            assert_same_means(loaded, saved)
        source, saved = target, after_a_step


def rescales_the_shards_to_one_factor(rank):
    model, handle = attached(rank)
    loss_of(model, inputs(rank, 0)).backward()
    handle.applied([0.5, 0.125][rank.index % 2])
    state = through_a_file(handle.state_dict())
    expected = mean_residuals(model, handle)
    for mean in expected.values():
        mean[(len(mean) + 1) // 2 :] *= 0.125 / 0.5

    resumed, second = attached(rank, mesh=mesh_of(rank, (4, 1)))
    assert not second.load_state_dict(state).exact
    assert set(second._sharer.usual_factors()) == {0.5}
    assert_same_means(mean_residuals(resumed, second), expected)


def test_another_mesh_keeps_what_the_residuals_are_worth_at_their_usual_factors(ranks):
    ranks.run(rescales_the_shards_to_one_factor)


@pytest.mark.parametrize("factor", [-1.0, 1e-40, math.inf, math.nan])
def test_a_state_with_an_impossible_usual_factor_is_refused(factor):
    with pytest.raises(Error, match="impossible usual factor"):
        blank_file({"weight[1]": 1}, {"weight[1]": factor}, flags=0, generation=1, rank=0, ranks=1)


def takes_the_states_of_ddp(rank):
    ddp = network().to(rank.device)
    ddp[0].bias.requires_grad_(False)
    ddp = DistributedDataParallel(ddp)
    first = attach(ddp, bits=1.0)
    train(rank, ddp, [0])
    model, handle = attached(rank)
    resumed = handle.load_state_dict(first.state_dict())
    assert (resumed.ranks, resumed.exact) == (4, False)
    names = [name for name, each in ddp.module.named_parameters() if each.requires_grad]
    expected = mean_over_ranks({name: first.residual(name) for name in names})
    assert_same_means(mean_residuals(model, handle), expected)


def test_a_sharded_model_takes_over_what_a_ddp_model_owed(ranks):
    ranks.run(takes_the_states_of_ddp)


def refuses_bad_states(rank):
    model, handle = attached(rank)
    train(rank, model, [0])
    earlier = through_a_file(handle.state_dict())
    train(rank, model, [1])
    state, owed = through_a_file(handle.state_dict()), handle.residual("2.weight")
    damaged = through_a_file(state)
    damaged[f"slot{rank.index}"][0][-9] ^= 1
    for bad, cause in [(damaged, "checksum"), ({}, "missing"), (earlier, "one step"), ({"a": 1}, "not from")]:
        with pytest.raises((Error, ValueError), match=cause):
            handle.load_state_dict(bad if rank.index == 1 else state)
    with pytest.raises(Error, match="missing"):  # Both replicas of the second shard.
        handle.load_state_dict({} if rank.index % 2 else state)
    other = attach(fully_shard(torch.nn.Linear(64, 255).to(rank.device), mesh=mesh_of(rank)))
    with pytest.raises(Error, match=r"no tensor .*\[255"):
        handle.load_state_dict(other.state_dict())
    assert_equal(handle.residual("2.weight"), owed)

    train(rank, model, [2])
    assert handle.load_state_dict(from_all_ranks(state)).exact
    assert_equal(handle.residual("2.weight"), owed)


def test_a_bad_state_on_one_rank_fails_all_and_changes_nothing(ranks):
    ranks.run(refuses_bad_states)


def sample_model(rank, mesh):
    model = torch.nn.Module()
    model.first, model.second = Probe({"weight": (9, 1024)}), Probe({"weight": (1, 5)})
    model.forward = lambda inputs: sum(getattr(model, name)({"weight": inputs[name]}) for name in inputs)
    for module in (model.to(rank.device).first, model):
        fully_shard(module, mesh=mesh)
    return model


def sample_inputs(rank):
    shapes = {"first": (9, 1024), "second": (1, 5)}
    return {name: noise(shape, name, rank.index).to(rank.device) for name, shape in shapes.items()}


def opens_a_sample(rank, name):
    """A sample has each rank's state after one pass of `sample_inputs`, and the results of that pass."""
    sample = torch.load(SAMPLES / name)[rank.index]
    model = sample_model(rank, mesh_of(rank)["shard"])
    handle = gradwire.torch.fsdp.attach(model, mesh_of(rank).get_group("replicate"), exchange="dense")
    handle.load_state_dict(sample["state"])
    assert_delivers_the_rest(rank, model, sample["results"])


def opens_the_adapters_sample(rank):
    model = sample_model(rank, mesh_of(rank))
    load_folder(attach(model, exchange="dense"), SAMPLES / "fsdp_folder")
    assert_delivers_the_rest(rank, model, torch.load(SAMPLES / "fsdp_folder_results.pt")[rank.index % 2])


def opens_the_distributed_checkpoint(rank, folder):
    """PyTorch 2.7 saved the handles of a sharded model and a DDP model, after a pass of `sample_inputs`."""
    model = sample_model(rank, mesh_of(rank))
    ddp = DistributedDataParallel(Probe({"weight": (9, 1024)}).to(rank.device))
    handles = {"sharded": attach(model, exchange="dense"), "ddp": attach(ddp, bits=1.0)}
    dcp.load(handles, checkpoint_id=folder / "checkpoint")
    results = torch.load(folder / "results.pt")[rank.index]
    assert_delivers_the_rest(rank, model, results["sharded"])
    means = mean_over_ranks(
        {"given": sample_inputs(rank)["first"], "owed": handles["ddp"].residual("weight")}
    )
    torch.testing.assert_close(results["ddp"] + means["owed"].float().cpu(), means["given"].float().cpu())
    assert means["owed"].any()


def assert_delivers_the_rest(rank, model, results):
    given = sample_inputs(rank)
    model({name: 0 * each for name, each in given.items()}).backward()
    for name, mean in mean_over_ranks({name: each.cpu() for name, each in given.items()}).items():
        shard = mean.tensor_split([(len(mean) + 1) // 2])[rank.index % 2]
        owed = getattr(model, name).weight.grad.to_local().cpu()
        torch.testing.assert_close(results[name] + owed, shard.float())
    assert model.first.weight.grad.to_local().any()


@pytest.mark.parametrize("name", ["fsdp_1.pt", "fsdp_2.pt", "fsdp_by_module_2.pt"])
def test_the_sample_of_each_version_delivers_what_it_owed(ranks, name):
    ranks.run(opens_a_sample, name)


def test_the_sample_of_an_adapters_folder_delivers_what_it_owed(ranks):
    ranks.run(opens_the_adapters_sample)


def test_the_sample_of_a_distributed_checkpoint_delivers_what_it_owed(ranks, tmp_path):
    subprocess.run(["tar", "-xzf", SAMPLES / "distributed_checkpoint.tar.gz"], cwd=tmp_path, check=True)
    ranks.run(opens_the_distributed_checkpoint, tmp_path)
