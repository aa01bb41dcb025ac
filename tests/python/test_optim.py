"""UpdateSharingAdam."""

import copy
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from ranks import from_all_ranks
from small_model import all_equal, inputs, loss_of, network, through_a_file, weights_of

from gradwire import Error
from gradwire.torch.optim import UpdateSharingAdam, _local_update


def train(rank, model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step).to(model[0].weight.dtype)).backward()
        optimizer.step()


def follow_pytorchs_adam(rank):
    model = network().to(rank.device)
    groups = [
        {"params": model[0].parameters(), "lr": 1e-2, "beta2": 0.9, "weight_decay": 0.5},
        {"params": model[2:].parameters()},
    ]
    optimizer = UpdateSharingAdam(groups, lr=3e-3, exchange="dense")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 3e-3], 10, cycle_momentum=False)
    # Each rank's own AdamW takes a step from the common weights, and the outcomes are averaged.
    twin = copy.deepcopy(model)
    groups = [
        {"params": twin[0].parameters(), "betas": (0.0, 0.9), "weight_decay": 0.5},
        {"params": twin[2:].parameters(), "betas": (0.0, 0.95), "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups)
    twin_scheduler = torch.optim.lr_scheduler.OneCycleLR(adam, [1e-2, 3e-3], 10, cycle_momentum=False)
    for step in range(4):
        train(rank, model, optimizer, [step])
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad
        adam.step()
        scheduler.step()
        twin_scheduler.step()
        mean = weights_of(twin).to(rank.device)
        dist.all_reduce(mean)
        torch.testing.assert_close(weights_of(model), mean.cpu() / rank.size, rtol=0, atol=1e-6)
        twin.load_state_dict(model.state_dict())


def test_without_compression_it_is_the_mean_of_adamw_steps(ranks):
    ranks.run(follow_pytorchs_adam)


def train_unlike_ranks(rank):
    model = network(seed=rank.index).to(rank.device)
    optimizer = UpdateSharingAdam(model.parameters(), lr=2e-3 * (1 + rank.index), weight_decay=0.1)
    before = loss_of(model, inputs(rank, 99)).item()
    for step in range(30):
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step)).backward()
        if step % 3 == rank.index:
            model[2].weight.grad = None
        optimizer.step()
    assert loss_of(model, inputs(rank, 99)).item() < before / 3
    stats = optimizer.stats()
    assert stats.bytes_sent < stats.dense_bytes / 20

    weights = weights_of(model)
    optimizer.param_groups[0]["lr"] = 0
    train(rank, model, optimizer, [30])
    assert torch.equal(weights, weights_of(model)), "what was held back must obey the new rate"
    return weights


def test_it_learns_and_replicas_stay_equal_whatever_their_seeds_rates_and_unused_parameters(ranks):
    assert all_equal(ranks.run(train_unlike_ranks))


def everything_of(model, optimizer):
    moments = [value.cpu().flatten() for state in optimizer.state.values() for value in state.values()]
    residual = torch.from_numpy(optimizer._sharer.residual("parameter 2[255x255]")).flatten()
    return torch.cat([weights_of(model), *moments, residual])


def skip_bad_steps(rank):
    model = network().to(rank.device)
    optimizer = UpdateSharingAdam(model.parameters(), weight_decay=0.1)
    train(rank, model, optimizer, range(2))
    before = everything_of(model, optimizer)
    for value in (torch.inf, torch.nan, 1e30):
        if rank.index == 1:
            model[2].weight.grad[7, 7] = value
        optimizer.step()
        assert torch.equal(before, everything_of(model, optimizer)), value
    weights = weights_of(model)
    train(rank, model, optimizer, [2])
    assert weights_of(model).isfinite().all() and not torch.equal(weights, weights_of(model))
    return weights_of(model)


def test_a_bad_gradient_on_one_rank_leaves_no_trace_on_any(ranks):
    assert all_equal(ranks.run(skip_bad_steps))


def train_with_a_scaler(rank, unscales_first):
    plain, model = network().to(rank.device), network().to(rank.device)
    train(rank, plain, UpdateSharingAdam(plain.parameters()), range(3))
    optimizer = UpdateSharingAdam(model.parameters())
    scaler = torch.amp.GradScaler(rank.device[:4], init_scale=2.0 ** (8 + rank.index), growth_interval=2)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, inputs(rank, step))).backward()
        if step == 3 and rank.index == 2:
            model[0].bias.grad[0] = torch.inf
        if unscales_first:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_(model.parameters(), 1e6)  # Now only the scaler knows of the inf.
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(weights_of(plain), weights_of(model))


@pytest.mark.parametrize("unscales_first", [False, True])
def test_each_rank_may_have_its_own_loss_scale_and_overflow_alone(ranks, unscales_first):
    ranks.run(train_with_a_scaler, unscales_first)


def open_the_sample_of_version_2(rank):
    """It is one step on this gradient, with lr=0.5, beta2=0.75, decay=1, `gather` and step_size=0.375."""
    gradient = torch.linspace(-1, 1, 1100)
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    optimizer = UpdateSharingAdam([weight], exchange="dense", decay=1.0)
    state = torch.load(Path(__file__).with_name("samples") / "update_sharing_adam_2.pt", weights_only=True)
    assert state["gradwire_version"] == 2
    optimizer.load_state_dict(state)
    torch.testing.assert_close(optimizer.state[weight]["exp_avg_sq"], 0.25 * gradient**2)
    optimizer.step()  # Adam's first update was the gradient's sign, of which 0.75 was sent.
    torch.testing.assert_close(weight.detach(), -0.5 * 0.25 * gradient.sign())


def test_the_sample_of_version_2_opens(ranks_of):
    ranks_of(1).run(open_the_sample_of_version_2)


def resume(rank):
    model = network().to(rank.device, torch.bfloat16)
    optimizer = UpdateSharingAdam(model.parameters(), lr=1e-2)
    train(rank, model, optimizer, range(3))
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    train(rank, model, optimizer, range(3, 6))

    resumed = network(seed=1).to(rank.device, torch.bfloat16)
    second = UpdateSharingAdam(resumed.parameters())
    resumed.load_state_dict(weights)
    with pytest.raises(Error, match="rank"):
        second.load_state_dict({**state, "gradwire": from_all_ranks(state["gradwire"])[0]})
    with pytest.raises(Error, match="format version 3" if rank.index == 1 else "rank 1"):
        second.load_state_dict({**state, "gradwire_version": 3} if rank.index == 1 else state)
    turned = [torch.nn.Parameter(parameter.detach().t().clone()) for parameter in model.parameters()]
    with pytest.raises(Error, match=r"parameter 0\[(255x64|64x255)\]"):
        UpdateSharingAdam(turned).load_state_dict(state)
    second.load_state_dict(state)
    train(rank, resumed, second, range(3, 6))
    assert torch.equal(everything_of(model, optimizer), everything_of(resumed, second))


def test_a_resume_is_exact_and_needs_every_ranks_state(ranks):
    ranks.run(resume)


def misuse(rank):
    model = network().to(rank.device)
    for options, message in [({"lr": -1}, "lr"), ({"beta2": 1}, "beta2"), ({"eps": 0}, "eps")]:
        with pytest.raises(ValueError, match=message):
            UpdateSharingAdam(model.parameters(), **options)
    with pytest.raises(ValueError, match="no beta1"):
        UpdateSharingAdam([{"params": model.parameters(), "betas": (0.9, 0.99)}])
    with pytest.raises(TypeError, match="float64"):
        UpdateSharingAdam(network().double().parameters())

    optimizer = UpdateSharingAdam(model.parameters())
    with pytest.raises(RuntimeError, match="at construction"):
        optimizer.add_param_group({"params": network().parameters()})
    with pytest.raises(ValueError, match="not the state of"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    with pytest.raises(TypeError, match="use its state_dict"):
        copy.deepcopy(optimizer)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    loss_of(wrapped, inputs(rank, 0)).backward()
    with pytest.warns(UserWarning, match="DistributedDataParallel"):
        optimizer.step()
    model[0].bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match="parameter 1 was frozen"):
        optimizer.step()


def test_misuse_is_named(ranks):
    ranks.run(misuse)


def replay_the_rule(rank):
    gradient, moment, eager_moment = (torch.zeros(100, device=rank.device) for _ in range(3))
    step = torch.ones((), device=rank.device)
    _local_update(gradient, moment, step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        update = _local_update(gradient, moment, step)
    for _ in range(3):
        gradient.normal_()
        graph.replay()
        assert torch.equal(update, _local_update(gradient, eager_moment, step))
        step += 1


def test_a_cuda_graph_holds_the_update_rule(ranks_of):
    ranks_of(3, "cuda").run(replay_the_rule)
