"""state_dict, load_state_dict, save and load."""

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import SHAPES, SMALL_BUCKETS, Probe, Rig, assert_equal, mean_over_ranks
from ranks import from_all_ranks
from small_model import through_a_file

import gradwire


def through_torch_save(rig, resumed, _):
    state = through_a_file(rig.handle.state_dict(), rig.rank.device)
    assert resumed.handle.load_state_dict(state).exact


def through_rank_0(rig, resumed, _):
    states = from_all_ranks(rig.handle.state_dict())
    assert resumed.handle.load_state_dict(states if rig.rank.index == 0 else []).exact


def through_a_folder(rig, resumed, folder):
    assert resumed.handle.load(folder) is None
    rig.handle.save(folder, b"rank %d" % rig.rank.index)
    assert resumed.handle.load(folder).attachment == b"rank %d" % rig.rank.index


def through_distributed_checkpoint(rig, resumed, folder):
    import torch.distributed.checkpoint as dcp

    dcp.save({"gradwire": rig.handle}, checkpoint_id=folder)
    dcp.load({"gradwire": resumed.handle}, checkpoint_id=folder)


def resumes(rank, carry, folder):
    rig = Rig(rank)
    rig.steps(range(3))
    resumed = Rig(rank, Probe().to(memory_format=torch.channels_last), SMALL_BUCKETS)
    carry(rig, resumed, folder)
    assert_equal(resumed.residuals(), rig.residuals())
    assert_equal(resumed.steps(range(3, 6)), rig.steps(range(3, 6)))


@pytest.mark.parametrize(
    "carry", [through_torch_save, through_rank_0, through_a_folder, through_distributed_checkpoint]
)
def test_a_resume_is_exact_with_other_buckets_and_another_memory_format(ranks, carry, tmp_path):
    ranks.run(resumes, carry, tmp_path)


def saves_alone(rank):
    rig = Rig(rank)
    rig.steps([0])
    if rank.index == 0:
        assert list(rig.handle.state_dict()) == ["rank0"]
        assert rig.handle.stats().steps == 1
    rig.steps([1])
    rig.check_books()
    return rig.handle.state_dict(), mean_over_ranks(rig.residuals())


def loads(rank, states, mean):
    rig = Rig(rank)
    resumed = rig.handle.load_state_dict(states)
    assert (resumed.ranks, resumed.exact) == (len(states), False)
    torch.testing.assert_close(mean_over_ranks(rig.residuals()), mean, rtol=0, atol=1e-6)


def test_another_number_of_ranks_keeps_the_mean_residual(ranks, ranks_of):
    states, means = zip(*ranks.run(saves_alone), strict=True)
    assert means[0]["a"].any()
    ranks_of(2, ranks.device).run(loads, list(states), means[0])


def refuses(rank):
    rig = Rig(rank)
    rig.steps([0])
    states = from_all_ranks(rig.handle.state_dict())
    rig.steps([1])
    before = rig.residuals()
    with pytest.raises(gradwire.Error, match=r"ranks? 1"):
        rig.handle.load_state_dict(states[0])
    with pytest.raises(ValueError if rank.index == 1 else gradwire.Error):
        rig.handle.load_state_dict(rig.model.state_dict() if rank.index == 1 else states)
    assert_equal(rig.residuals(), before)

    renamed = {name.replace("bias", "offset"): shape for name, shape in SHAPES.items()}
    for shapes, cause in [(renamed, "bias|offset"), ({**SHAPES, "a": (128, 96)}, r"a\[(96x128|128x96)\]")]:
        with pytest.raises(gradwire.Error, match=cause):
            Rig(rank, Probe(shapes)).handle.load_state_dict(states)


def test_missing_ranks_and_other_names_or_shapes_are_refused(ranks):
    ranks.run(refuses)
