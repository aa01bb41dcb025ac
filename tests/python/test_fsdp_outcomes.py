"""Under FSDP2 too, the residuals follow what the training loop does with a result."""

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import Probe, assert_equal, noise, rms
from fsdp_rig import mesh_of
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import clip_grad_norm_

from gradwire.torch import attach

SHAPE = (129, 192)  # The shards are unequal.
USUAL_NORM = 110  # Of a mean gradient on four ranks.
SPIKE = 1024


@pytest.fixture(params=["cpu", "cuda"])
def ranks(request, ranks_of):
    return ranks_of(4, request.param)


class Units(torch.nn.Module):
    """The gradient of each unit is the input of its name. One without an input is not run."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (Probe({"weight": SHAPE}) for _ in "ab")

    def __getitem__(self, name):
        return self.get_submodule(name)

    def forward(self, inputs):
        return sum(self[name]({"weight": value}) for name, value in inputs.items())


class Loop:
    def __init__(self, rank, **options):
        self.rank = rank
        self.model = Units().to(rank.device)
        for module in (self.model.a, self.model.b, self.model):
            fully_shard(module, mesh=mesh_of(rank))
        self.handle = attach(self.model, bits=1.0, **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)

    def backward(self, seed, size=1, names="ab"):
        """`size` may also give one for each unit."""
        sizes = size if isinstance(size, dict) else dict.fromkeys(names, size)
        inputs = {name: sizes[name] * noise(SHAPE, name, seed, self.rank.index) for name in names}
        self.model({name: value.to(self.rank.device) for name, value in inputs.items()}).backward()

    def step(self, seed, size=1, names="ab"):
        self.optimizer.zero_grad()
        self.backward(seed, size, names)
        return {name: self.model[name].weight.grad.to_local().cpu().clone() for name in names}

    def mean(self, name, seed):
        """This rank's shard of it."""
        whole = sum(noise(SHAPE, name, seed, index) for index in range(self.rank.size)) / self.rank.size
        return whole.chunk(2)[self.rank.index % 2]


def clips_a_spike(rank, by_hand):
    loop, errors = Loop(rank), []
    for step in range(8):
        size = SPIKE if step == 5 else 1
        errors.append(rms(loop.step(step, size)["a"] - size * loop.mean("a", step)))
        norm = clip_grad_norm_(loop.model.parameters(), USUAL_NORM)
        loop.handle.applied(USUAL_NORM / norm) if by_hand else loop.optimizer.step()
    assert errors[5] > 100 * errors[4] and errors[7] < 2 * errors[4], errors


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_clipped_spike_is_gone_within_2_steps(ranks, by_hand):
    ranks.run(clips_a_spike, by_hand)


def skips(rank):
    """The twin never runs the passes that the loop throws away. The last of those leaves out unit b."""
    loop, twin = Loop(rank), Loop(rank)
    not_finite = {"a": float("nan") if rank.index == 1 else 1, "b": 1}
    for step, size in enumerate([not_finite, SPIKE, not_finite, None, 1]):
        if size is not None:
            loop.step((step, "skipped"), size, "a" if size == 1 else "ab")
        if step == 1:
            loop.backward((step, "added"))
        assert_equal(loop.step(step), twin.step(step))
        loop.optimizer.step()
        twin.optimizer.step()


def test_a_skipped_step_leaves_no_trace_in_any_unit(ranks):
    ranks.run(skips)


def goes_on_after_an_error(rank):
    def fail(_):
        raise torch.OutOfMemoryError("a test's")

    loop, twin = Loop(rank), Loop(rank)
    for step in range(3):
        if step == 1:
            loop.optimizer.zero_grad()
            inputs = {name: noise(SHAPE, name, rank.index).to(rank.device).requires_grad_() for name in "ab"}
            inputs["a"].register_hook(fail)  # Unit b has been averaged by then.
            with pytest.raises(torch.OutOfMemoryError):
                loop.model(inputs).backward()
            assert loop.handle.stats().steps == 2
            loop.model.reset_iter_state()
        assert_equal(loop.step(step), twin.step(step))


def test_a_pass_that_raises_leaves_no_trace(ranks):
    if not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("this PyTorch has no reset_iter_state")
    ranks.run(goes_on_after_an_error)


def scales_the_loss(rank):
    """One shard of one unit overflows, also in the first steps, and the scale changes in every step."""
    scaler = torch.amp.GradScaler(torch.device(rank.device).type, init_scale=4.0, growth_interval=1)
    loop, twin = Loop(rank, scaler=scaler), Loop(rank)
    for step in range(4):
        for overflows in [True] * {0: 3, 2: 1}.get(step, 0) + [False]:
            loop.optimizer.zero_grad()
            inputs = {name: noise(SHAPE, name, step, rank.index).to(rank.device) for name in "ab"}
            if overflows and rank.index == 3:
                inputs["a"][0, 0] = float("inf")
            scaler.scale(loop.model(inputs)).backward()
            scaler.step(loop.optimizer)
            scaler.update()
        twin.step(step)
        twin.optimizer.step()
        for name in "ab":
            assert_equal(loop.model[name].weight.to_local(), twin.model[name].weight.to_local())


def test_a_loss_scaler_changes_nothing_and_its_skipped_step_is_undone_in_all_shards(ranks):
    ranks.run(scales_the_loss)


def scales_at_will(rank):
    loop, expected = Loop(rank), {"a": 0, "b": 0}
    for step, factor in enumerate([1, 0.25, 0, 0.01, 1, 0.5, 1, 1]):
        loop.optimizer.zero_grad()
        for number, names in enumerate(["ab", "a"] if step % 2 else ["ab"]):
            loop.backward((step, number), names=names)
            for name in names:
                expected[name] += factor * loop.mean(name, (step, number))
        if factor:
            for parameter in loop.model.parameters():
                parameter.grad.mul_(factor)
            loop.optimizer.step()
    for step in range(40):  # The residuals drain.
        loop.step(step, size=0)
        loop.optimizer.step()
    for name, total in expected.items():
        assert rms(loop.model[name].weight.detach().to_local().cpu() + total) < 1e-3


def test_factor_times_result_adds_up_to_factor_times_mean(ranks):
    ranks.run(scales_at_will)


def resumes(rank):
    sizes = [1, 4, SPIKE, SPIKE, 1, 1]

    def train(loop, steps, states=None):
        results = []
        for step in steps:
            results.append(loop.step(step, sizes[step]))
            if clip_grad_norm_(loop.model.parameters(), USUAL_NORM).full_tensor() < 100 * USUAL_NORM:
                loop.optimizer.step()
            if states is not None:
                states.append(loop.handle.state_dict())
        return results

    expected, states = train(Loop(rank), range(6)), []
    assert_equal(train(Loop(rank), range(6), states), expected)
    for step in (1, 2):
        resumed = Loop(rank)
        resumed.handle.load_state_dict(states[step])
        resumed.model.load_state_dict(resumed.model.state_dict(), assign=True)
        resumed.optimizer = torch.optim.SGD(resumed.model.parameters(), lr=1)
        assert_equal(train(resumed, range(step + 1, 6)), expected[step + 1 :])


def test_a_resume_is_exact_around_clipped_and_skipped_steps(ranks):
    ranks.run(resumes)
