"""The Averager's rounds."""

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from ranks import from_all_ranks
from small_model import all_equal, through_a_file

import gradwire
from gradwire.torch import Averager


def tensors_of(index, round_, device):
    generator = torch.Generator().manual_seed(100 * round_ + index)
    return {
        "transposed": torch.randn(300, 200, generator=generator).to(device).T,
        "half": torch.randn(20_000, generator=generator).to(device, torch.bfloat16),
        "scalar": torch.randn((), generator=generator).to(device),
    }


def flat(tensors):
    return torch.cat([tensors[name].double().cpu().flatten() for name in sorted(tensors)])


def owed(averager):
    names = ("half[20000]", "scalar[]", "transposed[200x300]")
    return flat({name: torch.from_numpy(averager._sharer.residual(name)) for name in names})


def run_round(rank, averager, round_):
    averager.start(tensors_of(rank.index, round_, rank.device))
    means = averager.wait()
    assert averager.commit()
    return flat(means)


def run_rounds(rank):
    averager = Averager(tensors_of(rank.index, 0, rank.device))
    given = delivered = 0
    for round_ in range(8):
        tensors = tensors_of(rank.index, round_, rank.device)
        if round_ == 5 and rank.index == 2:
            tensors["half"][9] = torch.inf
        before = owed(averager)
        averager.start({"half": tensors["half"]})
        averager.start({name: tensors[name] for name in ("transposed", "scalar")})
        tensors["transposed"].zero_()  # The caller goes on with its tensors, and with its group.
        dist.all_reduce(torch.ones(3, device=rank.device))
        if round_ == 2 or (round_ == 3 and rank.index == 1):
            averager.abort()
        else:
            means = averager.wait()
            assert averager.commit() == (round_ not in (3, 5))
        if round_ in (2, 3, 5):
            assert torch.equal(before, owed(averager))
        else:
            given += sum(flat(tensors_of(index, round_, "cpu")) for index in range(rank.size)) / rank.size
            delivered += flat(means)
    residual = sum(from_all_ranks(owed(averager))) / rank.size
    assert (given - delivered - residual).norm() < 1e-5 * given.norm()
    assert 0 < residual.norm() < 0.75 * given.norm()
    assert averager.stats().bytes_sent < averager.stats().dense_bytes / 10
    return delivered


def test_committed_rounds_lose_nothing_and_others_leave_no_trace(ranks):
    assert all_equal(ranks.run(run_rounds))


def resume(rank):
    first, second = (Averager(tensors_of(0, 0, rank.device)) for _ in range(2))
    run_round(rank, first, 0)
    state, residual = through_a_file(first.state_dict()), owed(first)
    with pytest.raises(ValueError if rank.index == 1 else gradwire.Error):
        second.load_state_dict({"rank1": {}} if rank.index == 1 else state)
    turned = Averager({name: tensor.t() for name, tensor in tensors_of(0, 0, rank.device).items()})
    with pytest.raises(gradwire.Error, match=r"transposed\[(200x300|300x200)\]"):
        turned.load_state_dict(state)
    second.load_state_dict(state)
    assert torch.equal(run_round(rank, first, 1), run_round(rank, second, 1))

    merged = {key: value for part in from_all_ranks(state) for key, value in part.items()}
    mean = sum(from_all_ranks(residual)) / rank.size
    pair = dist.new_group([1, 2])
    if rank.index > 0:
        smaller = Averager(tensors_of(0, 0, rank.device), group=pair)
        smaller.load_state_dict(merged)
        torch.testing.assert_close(owed(smaller), mean, rtol=0, atol=1e-5)


def test_a_resume_is_exact_and_fewer_ranks_keep_the_mean(ranks):
    ranks.run(resume)


def misuse(rank):
    tensors = tensors_of(rank.index, 0, rank.device)
    with pytest.raises(TypeError, match=r"count is torch\.int64"):
        Averager({"count": torch.arange(3)})
    with pytest.raises(TypeError, match="must map names to tensors, but is a list"):
        Averager([torch.zeros(3)])
    averager = Averager(tensors)
    with pytest.raises(RuntimeError, match="no round"):
        averager.commit()
    with pytest.raises(ValueError, match="no tensor named 'other'"):
        averager.start({"other": tensors["half"]})
    with pytest.raises(ValueError, match="has the shape"):
        averager.start({"transposed": tensors["transposed"].T})
    averager.start(tensors)
    with pytest.raises(RuntimeError, match="in this round already"):
        averager.start(tensors)
    averager.wait()
    for call in (averager.state_dict, lambda: averager.start(tensors)):
        with pytest.raises(RuntimeError, match="commit or abort"):
            call()
    assert averager.commit()


def test_misuse_is_named_and_does_no_harm(ranks):
    ranks.run(misuse)


def exempt_a_tensor(rank):
    averager = Averager(tensors_of(0, 0, rank.device))
    averager.set_bits("dense", ["transposed"])
    assert averager.budget().tensors["transposed"] == "dense"
    averager.start(tensors_of(rank.index, 0, rank.device))
    mean = sum(tensors_of(index, 0, rank.device)["transposed"] for index in range(3)) / 3
    torch.testing.assert_close(averager.wait()["transposed"], mean)
    assert averager.commit()


def test_an_exempt_tensor_gets_the_exact_mean(ranks):
    ranks.run(exempt_a_tensor)
