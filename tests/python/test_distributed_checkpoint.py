"""torch.distributed.checkpoint, which keeps one value for each key, must keep the state of every rank."""

import functools
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ddp_rig import Probe, Rig, assert_equal
from small_model import inputs, loss_of, network, through_a_file, weights_of
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from gradwire.torch import Averager, UpdateSharingAdam, attach

SAMPLES = Path(__file__).resolve().parents[1] / "compatibility" / "samples" / "python"


@pytest.fixture(params=["cpu", "cuda"])
def ranks(request, ranks_of):
    return ranks_of(4, request.param)


@functools.cache
def pair_of(rank):
    return dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]


@functools.cache
def gloo_world():
    """async_save needs a group for the CPU."""
    return dist.new_group(backend="gloo")


def as_one_file(rank, folder):
    file = folder.with_name(f"{folder.name}-{rank.index}.pt")
    dcp_to_torch_save(folder, file)
    return torch.load(file)


def resume_handles(rank, folder):
    rig, resumed, converted = (Rig(rank, ddp={"process_group": pair_of(rank)}) for _ in range(3))
    rig.steps(range(2))
    dcp.save({"gradwire": rig.handle}, checkpoint_id=folder)
    dcp.load({"gradwire": resumed.handle}, checkpoint_id=folder)
    assert_equal(resumed.handle.state_dict(), rig.handle.state_dict())
    states = as_one_file(rank, folder)["gradwire"]
    assert sorted(states) == ["rank0", "rank0_of_group1", "rank1", "rank1_of_group1"]  # Stored names.
    converted.handle.load_state_dict(states)
    expected = rig.steps([2])
    assert_equal(resumed.steps([2]), expected)
    assert_equal(converted.steps([2]), expected)


def test_ddp_on_subgroups(ranks, tmp_path):
    ranks.run(resume_handles, tmp_path / "saved")


def resume_from_keys_without_a_group(rank, folder):
    rig, resumed = (Rig(rank, ddp={"process_group": pair_of(rank)}) for _ in range(2))
    rig.steps(range(2))
    entry, (state,) = f"stage{rank.index % 2}", rig.handle.state_dict().values()
    dcp.save({entry: {f"rank{rank.index // 2}": state}}, checkpoint_id=folder)
    assert resumed.handle.load_state_dict(as_one_file(rank, folder)[entry]).exact
    assert_equal(resumed.residuals(), rig.residuals())


def test_the_keys_of_version_0_1_open_on_subgroups(ranks, tmp_path):
    ranks.run(resume_from_keys_without_a_group, tmp_path / "saved")


def mean_of(rank, averager, round_):
    averager.start({"values": inputs(rank, round_).repeat(8, 1)})
    mean = averager.wait()["values"]
    assert averager.commit()
    return mean


def resume_averagers(rank, folder):
    first, second = (
        Averager({"values": inputs(rank, 0).repeat(8, 1)}, group=pair_of(rank)) for _ in range(2)
    )
    mean_of(rank, first, 0)
    saving = dcp.async_save({"averager": first}, checkpoint_id=folder, process_group=gloo_world())
    expected = mean_of(rank, first, 1)
    saving.result()
    dcp.load({"averager": second}, checkpoint_id=folder)
    assert torch.equal(mean_of(rank, second, 1), expected)


def test_averagers_on_subgroups_saved_in_the_background(ranks, tmp_path):
    ranks.run(resume_averagers, tmp_path)


class Run:
    def __init__(self, rank, group, seed, lr):
        self.rank = rank
        self.model = network(seed).to(rank.device)
        self.model[0].weight.requires_grad_(False)
        self.optimizer = UpdateSharingAdam(self.model.parameters(), lr=lr, group=group)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.model, inputs(self.rank, step)).backward()
            self.optimizer.step()
        return weights_of(self.model)

    def entries(self, options):
        if options is None:
            return {"optimizer": self.optimizer}
        return {"optimizer": get_state_dict(self.model, self.optimizer, options=options)[1]}


def resume_optimizers(rank, folder, way):
    group = pair_of(rank) if way == "subgroups" else None
    options = {
        "get_state_dict": StateDictOptions(),
        "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    }.get(way)
    run, resumed = Run(rank, group, seed=0, lr=1e-2), Run(rank, group, seed=1, lr=1.0)
    run.train(range(3))
    resumed.model.load_state_dict(run.model.state_dict())
    dcp.async_save(run.entries(options), checkpoint_id=folder, process_group=gloo_world()).result()
    expected = run.train(range(3, 5))

    entries = resumed.entries(options)
    assert resumed.optimizer.stats().steps == 0
    if way == "one file":
        resumed.optimizer.load_state_dict(as_one_file(rank, folder)["optimizer"])
    else:
        dcp.load(entries, checkpoint_id=folder)
    if options is not None:
        state = {"model_state_dict": resumed.model.state_dict(), "optim_state_dict": entries["optimizer"]}
        set_state_dict(resumed.model, resumed.optimizer, **state, options=options)
    assert torch.equal(resumed.train(range(3, 5)), expected)


@pytest.mark.parametrize("way", ["entry", "subgroups", "get_state_dict", "flattened", "one file"])
def test_an_optimizer_that_has_not_stepped_gets_its_ranks_moments_and_residuals(ranks, way, tmp_path):
    if way == "flattened" and torch.__version__ < "2.10":
        pytest.skip("this PyTorch cannot flatten a nested state")
    ranks.run(resume_optimizers, tmp_path / "saved", way)


def open_what_version_0_1_saved(rank, folder):
    saved = {name: torch.load(SAMPLES / f"{name}.pt") for name in ("handle", "update_sharing_adam")}
    dcp.save(saved, checkpoint_id=folder)
    models = [Probe({"weight": (33, 32)}) for _ in range(3)]
    direct, handle = (
        attach(torch.nn.parallel.DistributedDataParallel(model), 2.0, exchange="gather")
        for model in models[:2]
    )
    direct.load_state_dict(saved["handle"])
    dcp.load({"handle": handle}, checkpoint_id=folder)
    assert handle.residual("weight").any()
    assert_equal(handle.residual("weight"), direct.residual("weight"))

    optimizer = UpdateSharingAdam(models[2].parameters())
    optimizer.load_state_dict(as_one_file(rank, folder)["update_sharing_adam"])
    moment = saved["update_sharing_adam"]["state"][0]["exp_avg_sq"]
    assert_equal(optimizer.state[models[2].weight]["exp_avg_sq"], moment)


def open_a_state_without_shaping(rank, folder):
    before, after = Rig(rank, shaping=False), Rig(rank)
    before.steps(range(2))
    dcp.save({"handle": before.handle}, checkpoint_id=folder)
    dcp.load({"handle": after.handle}, checkpoint_id=folder)
    assert_equal(after.residuals(), before.residuals())
    [state] = through_a_file(after.handle.state_dict()).values()
    assert type(state) is torch.Tensor


def test_a_state_that_is_shorter_since_it_has_no_shaping_opens(ranks, tmp_path):
    ranks.run(open_a_state_without_shaping, tmp_path / "saved")


def test_a_checkpoint_of_version_0_1_opens(ranks_of, tmp_path):
    ranks_of(1).run(open_what_version_0_1_saved, tmp_path / "saved")
