"""Loss scaling, steps that are not finite, and spikes."""

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import SMALL_BUCKETS, Rig, assert_equal, mean_over_ranks, rms


def scaled_step(rig, scaler, optimizer, inputs):
    """Gives the unscaled gradients."""
    optimizer.zero_grad()
    scaler.scale(rig.ddp(inputs)).backward()
    scaler.step(optimizer)
    scaler.update()
    return rig.gradients()


def overflows(rank, ddp, culprit, name, value):
    scaler = torch.amp.GradScaler(rank.device.split(":")[0], init_scale=1024, growth_interval=2)
    scaler.get_scale = None  # It would wait for the GPU.
    rig, twin = Rig(rank, ddp=ddp, scaler=scaler), Rig(rank, ddp=ddp)
    optimizer = torch.optim.SGD(rig.model.parameters(), lr=1)
    without = ("b",) if ddp.get("find_unused_parameters") else ()
    scales = []
    for step in range(5):
        if step == 3:
            before = rig.residuals(), [p.detach().clone() for p in rig.model.parameters()]
            spoiled = rig.inputs("spoiled", without)
            if rank.index == culprit:
                spoiled[name].view(-1)[-1] = value
            scaled_step(rig, scaler, optimizer, spoiled)
            assert_equal((rig.residuals(), list(rig.model.parameters())), before)
        scales.append(1024 if step == 0 else scaler._scale.item())
        inputs = rig.inputs(step, without if step else ())
        # Powers of two scale exactly, so the twin, which has no scaler and no bad step, gets the same bits.
        assert_equal(scaled_step(rig, scaler, optimizer, inputs), twin.step(inputs))
        rig.book_inputs(inputs)
        rig.book_results()
    assert scales == [1024, 1024, 2048, 1024, 1024], scales
    assert rig.handle.stats().codec.skipped_steps == 1
    rig.check_books()


@pytest.mark.parametrize(
    ("unused", "culprit", "name", "value"),
    [(False, 1, "a", float("inf")), (False, 2, "bias", float("nan")), (True, 0, "c", -float("inf"))],
)
def test_a_changing_scale_and_a_skipped_step_leave_no_trace(ranks, unused, culprit, name, value):
    ranks.run(overflows, {**SMALL_BUCKETS, "find_unused_parameters": unused}, culprit, name, value)


def backs_off(rank, given, fused):
    """Gives each finite step's error, and that of the weights, which are the sum of what was applied."""
    scaler = torch.amp.GradScaler(rank.device.split(":")[0], growth_interval=3)
    rig = Rig(rank, ddp=SMALL_BUCKETS, scaler=scaler if given else None)
    optimizer = torch.optim.SGD(rig.model.parameters(), lr=1, fused=fused)
    errors, expected = [], 0
    for step in range(20):
        inputs = rig.inputs(step)
        mean = mean_over_ranks({"a": inputs["a"].cpu()})["a"]
        overflows = step == 0 or 8 <= step < 14
        if overflows and rank.index == 1:
            inputs["bias"][0] = float("inf")
        optimizer.zero_grad()
        scaler.scale(rig.ddp(inputs)).backward()
        if not overflows:
            errors.append(rms(rig.gradients()["a"] / scaler.get_scale() - mean))
            expected += mean
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return errors, rms(rig.model.a.detach().cpu() + expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_attach_was_not_given_does_no_harm(ranks, fused):
    (errors, in_all), *_ = ranks.run(backs_off, False, fused)
    (usual_errors, usual_in_all), *_ = ranks.run(backs_off, True, fused)
    assert max(errors) < 1.5 * max(usual_errors) < 2, (errors, usual_errors)
    assert in_all < 1.5 * usual_in_all < 1.5, (in_all, usual_in_all)


def by_default(rank):
    rig, twin = Rig(rank, ddp=SMALL_BUCKETS), Rig(rank, ddp=SMALL_BUCKETS)
    for step in range(4):
        if step == 2:
            spoiled = rig.inputs("spoiled")
            if rank.index == 1:
                spoiled["bias"].view(-1)[-1] = float("nan")
            assert not all(gradient.isfinite().all() for gradient in rig.step(spoiled).values())
        assert_equal(rig.step(rig.inputs(step)), twin.step(rig.inputs(step)))


def test_a_step_that_is_not_finite_leaves_no_trace_by_default(ranks):
    ranks.run(by_default)


def without_a_scaler(rank):
    rig = Rig(rank, scaler=torch.amp.GradScaler("cpu", enabled=False), rollback=False)
    inputs = rig.inputs(0)
    if rank.index == 1:
        inputs["a"][0, 0] = float("inf")
    assert rig.step(inputs)["a"].isnan().all()
    assert all(result.isfinite().all() for result in rig.step(rig.inputs(1)).values())


def test_without_a_scaler_every_rank_sees_nan_once(ranks):
    ranks.run(without_a_scaler)


def steps_to_recover(rank, most_steps, **options):
    """After a spike of 1000 times, how many steps leave the residual above twice its usual size."""
    rig = Rig(rank, **options)
    rig.steps(range(10))
    usual = rms(rig.handle.residual("a"))
    rig.step({name: 1000 * value for name, value in rig.inputs("spike").items()})
    seen = torch.nn.utils.clip_grad_norm_(rig.model.parameters(), 1.0)
    assert seen > 300 * sum(p.numel() for p in rig.model.parameters()) ** 0.5, "clipping missed the spike"
    sizes = []
    for step in range(most_steps):
        sizes.append(rms(rig.handle.residual("a")) / usual)
        rig.steps([10 + step])
    return sum(size > 2 for size in sizes), sizes


@pytest.mark.parametrize(("options", "most_steps"), [({}, 40), ({"guard": True}, 10)])
def test_the_residual_recovers_from_a_spike_that_no_optimizer_saw(ranks_of, options, most_steps):
    for steps, sizes in ranks_of(3).run(steps_to_recover, most_steps + 5, **options):
        assert 0 < steps <= most_steps, sizes  # As docs/budget.md says.
