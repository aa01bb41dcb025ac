"""The residuals follow what the training loop does with a result: clip it, skip it, keep it or read it."""

import itertools

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import (
    SHAPES,
    SMALL_BUCKETS,
    Probe,
    Rig,
    assert_equal,
    assert_same_on_all_ranks,
    clip_in_any_format,
    mean_over_ranks,
    rms,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

USUAL_NORM = 110  # Of a mean gradient for SHAPES on three ranks.
SPIKE = 1024


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, lr=2**-6, **options)


def backward(rig, step, size=1, without=()):
    inputs = {name: size * value for name, value in rig.inputs(step, without).items()}
    rig.ddp(inputs).backward()
    return inputs


def means_of(inputs):
    return mean_over_ranks({name: value.cpu() for name, value in inputs.items()})


def clip(parameters):
    clip_grad_norm_(parameters, 2 * USUAL_NORM)


# Each of these takes a rig, and gives a function that runs `run_backward`, clips and steps.


def clipping(rig, optimizer=None):
    optimizer = optimizer or sgd(rig.model.parameters())

    def step(run_backward):
        run_backward()
        clip(rig.model.parameters())
        optimizer.step()

    return step


def clipping_each_group(rig):
    groups = [[rig.model.a, rig.model.bias], [rig.model.b, rig.model.c]]
    optimizer = sgd([{"params": group} for group in groups])

    def step(run_backward):
        run_backward()
        clip_grad_norm_(groups[0], 2 * USUAL_NORM)
        clip_grad_norm_(groups[1], USUAL_NORM)
        optimizer.step()

    return step


def clipping_in_a_closure(rig):
    optimizer, turns = sgd(rig.model.parameters()), itertools.count()

    def step(run_backward):
        def closure():
            run_backward()
            clip(rig.model.parameters())

        optimizer.step(closure) if next(turns) % 2 else optimizer.step(closure=closure)

    return step


def clipping_for_lbfgs(rig):
    optimizer = torch.optim.LBFGS(rig.model.parameters(), lr=0, max_iter=1)

    def step(run_backward):
        optimizer.step(lambda: (run_backward(), clip(rig.model.parameters()), 0.0)[-1])

    return step


def clipping_for_sharded_state(rig):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It is slow to import.

    return clipping(rig, ZeroRedundancyOptimizer(rig.model.parameters(), torch.optim.SGD, lr=0.1))


def clipping_for_an_optimizer_that_writes_to_grad(rig):
    return clipping(rig, sgd(rig.model.parameters(), momentum=0.9, nesterov=True, foreach=True))


def clipping_master_copies(rig):
    masters = [parameter.detach().float().clone() for parameter in rig.model.parameters()]
    optimizer = sgd(masters)

    def step(run_backward):
        run_backward()
        for master, parameter in zip(masters, rig.model.parameters(), strict=True):
            master.grad = parameter.grad.float().clone()
        clip(masters)
        optimizer.step()
        for master, parameter in zip(masters, rig.model.parameters(), strict=True):
            parameter.data.copy_(master)

    return step


def clipping_and_saying_so(rig):
    def step(run_backward):
        run_backward()
        norm = clip_grad_norm_(rig.model.parameters(), 2 * USUAL_NORM)
        rig.handle.applied((2 * USUAL_NORM / norm).clamp(max=1))

    return step


def clips_a_spike(rank, loop, dtypes=None, ddp=None):
    model = Probe(dtypes=dtypes)
    rig = Rig(rank, model if loop is clipping_for_lbfgs else model.to(memory_format=torch.channels_last), ddp)
    step, errors = loop(rig), []

    def run_backward(number):
        rig.model.zero_grad()
        means = means_of(backward(rig, number, SPIKE if number == 5 and rank.index == 1 else 1))
        errors.append({name: rms(result - means[name]) for name, result in rig.gradients().items()})

    for number in range(8):
        step(lambda number=number: run_backward(number))
    for name in "abc":
        usual, spike, _, second = (each[name] for each in errors[4:])
        # The clipped spike is still twice a usual gradient, and so is what its rounding leaves.
        assert spike > 100 * usual and second < 2.5 * usual, (name, usual, spike, second)


@pytest.mark.parametrize(
    "loop",
    [
        clipping,
        clipping_each_group,
        clipping_in_a_closure,
        clipping_for_lbfgs,
        clipping_for_sharded_state,
        clipping_for_an_optimizer_that_writes_to_grad,
        clipping_master_copies,
        clipping_and_saying_so,
    ],
)
def test_a_clipped_spike_is_gone_within_2_steps(ranks, loop):
    ranks.run(clips_a_spike, loop)


@pytest.mark.parametrize("loop", [clipping, clipping_master_copies])
def test_a_clipped_spike_in_16_bits_is_gone_within_2_steps(ranks, loop):
    dtypes = {"a": torch.bfloat16, "c": torch.float16, "bias": torch.bfloat16}
    ranks.run(clips_a_spike, loop, dtypes, {**SMALL_BUCKETS, "gradient_as_bucket_view": True})


def has_a_blank_sample(rank):
    rig = Rig(rank)
    step = clipping(rig)

    def run_backward(number):
        inputs = rig.inputs(number)
        inputs["a"][:48, :64] = inputs["a"][48:, 32:] = 0  # The diagonal lies in there.
        rig.model.zero_grad()
        (rig.ddp(inputs) * (SPIKE if number == 3 else 1)).backward()

    for number in range(4):
        step(lambda number=number: run_backward(number))
    assert 0 < rms(rig.handle.residual("a")) < 2


def test_a_tensor_whose_sample_is_zero_follows_its_group(ranks):
    ranks.run(has_a_blank_sample)


def scales_at_will(rank, passes, exchange):
    """The weights are the sum of factor times result, so they show the law without the library's books."""
    rig = Rig(rank, ddp={**SMALL_BUCKETS, "find_unused_parameters": True}, exchange=exchange)
    optimizer = torch.optim.SGD(rig.model.parameters(), lr=1)
    expected = dict.fromkeys(SHAPES, 0)
    for step, factor in enumerate([1, 0.25, 0.9, 0, 0.01, 1, 0.5, 0, 0, 0.1, 1]):
        optimizer.zero_grad()
        for number, (syncs, without) in enumerate(passes if step % 3 else passes[-1:]):
            rig.ddp.require_backward_grad_sync = syncs
            for name, mean in means_of(backward(rig, (step, number), without=without)).items():
                expected[name] += factor * mean
        if factor:
            for parameter in rig.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
            optimizer.step()
    owed = mean_over_ranks(rig.residuals())
    assert 0 < rms(owed["a"]) < 2
    for name, parameter in rig.parameters.items():
        torch.testing.assert_close(owed[name] - parameter.detach().cpu(), expected[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("passes", "exchange"),
    [
        pytest.param([(True, ())], "gather", id="one pass"),
        pytest.param([(False, ()), (True, ())], "sharded", id="no_sync"),
        pytest.param([(True, ())] * 3, "sharded", id="without no_sync"),
        pytest.param([(True, ()), (False, ()), (True, ())], "gather", id="mixed"),
        pytest.param([(True, ("a",)), (True, ("b", "c")), (True, ("a", "c"))], "sharded", id="unused"),
    ],
)
def test_factor_times_result_adds_up_to_factor_times_mean(ranks, passes, exchange):
    ranks.run(scales_at_will, passes, exchange)


def discards(rank, ddp, set_to_none, clears_after_forward):
    """The twin never runs the passes that the rig throws away."""
    rig, twin = Rig(rank, ddp=ddp), Rig(rank, ddp=ddp)
    optimizer = sgd(rig.model.parameters())

    def run_backward(inputs):
        if not clears_after_forward:
            optimizer.zero_grad(set_to_none)
        loss = rig.ddp(inputs)
        if clears_after_forward:
            optimizer.zero_grad(set_to_none)
        loss.backward()

    for step in range(5):
        run_backward(rig.inputs(step))
        assert_equal(rig.gradients(), twin.step(rig.inputs(step)))
        optimizer.step()
        for number in range(step % 3):
            run_backward({name: SPIKE * value for name, value in rig.inputs((step, number)).items()})


@pytest.mark.parametrize(
    ("views", "set_to_none", "clears_after_forward"),
    [(False, True, False), (False, False, True), (True, True, True), (True, False, False)],
)
def test_a_skipped_step_leaves_no_trace(ranks, views, set_to_none, clears_after_forward):
    ddp = {**SMALL_BUCKETS, "gradient_as_bucket_view": views}
    ranks.run(discards, ddp, set_to_none, clears_after_forward)


def skips_in_awkward_places(rank):
    """The very first pass, more spikes in a row than the hook's limit, and weights that decay meanwhile."""
    rig, twin = Rig(rank), Rig(rank)
    optimizer = sgd(rig.model.parameters())
    for step, skipped in enumerate([1, 20, 2]):
        for number in range(skipped):
            optimizer.zero_grad()
            backward(rig, (step, number), SPIKE)
            with torch.no_grad():
                rig.model.a.mul_(0.5)
        assert_equal(rig.step(rig.inputs(step)), twin.step(rig.inputs(step)))
        optimizer.step()


def test_a_skip_leaves_no_trace_at_the_start_or_in_a_burst(ranks):
    ranks.run(skips_in_awkward_places)


def adds_up_results_now_and_then(rank):
    rig = Rig(rank, Probe({"a": SHAPES["a"]}))
    optimizer, undone = sgd(rig.model.parameters()), []
    for step, passes in enumerate([1, 2, 1, 2, 1, 2]):
        total = 0
        for number in range(passes):
            before = rig.handle.residual("a")
            backward(rig, (step, number))
            total = total + rig.model.a.grad
            if number < passes - 1:
                optimizer.zero_grad()
                undone.append(torch.equal(rig.handle.residual("a"), before))
        rig.model.a.grad = total
        optimizer.step()
        optimizer.zero_grad()
    assert undone == [True, False, False]  # Only the optimizer's step shows that a cleared result was kept.


def test_a_loop_that_adds_up_results_is_mistaken_only_once(ranks_of):
    ranks_of(2).run(adds_up_results_now_and_then)


def steps_on_zeros(rank):
    rig, twin = Rig(rank), Rig(rank)
    optimizer = sgd(rig.model.parameters(), momentum=0.9)
    for step in range(3):
        assert_equal(rig.step(rig.inputs(step)), twin.step(rig.inputs(step)))
        optimizer.step()
        rig.step(rig.inputs((step, "zeroed")))
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()


def test_a_step_on_zeroed_gradients_leaves_no_trace(ranks):
    ranks.run(steps_on_zeros)


def trains_two_nets(rank, set_to_none):
    """As in a GAN, each net also gets a gradient in the other's pass, and clears it before its own."""
    rig = Rig(rank, ddp=SMALL_BUCKETS)
    nets = [["a", "bias"], ["b", "c"]]
    optimizers = [torch.optim.SGD([rig.parameters[name] for name in net], lr=1) for net in nets]
    for step in range(10):
        if step == 2:  # Both optimizers have been seen, and the books begin.
            optimizers[0].zero_grad(set_to_none)
            expected = {name: owed - weight for name, (owed, weight) in balance(rig).items()}
        optimizers[step % 2].zero_grad(set_to_none)
        means = means_of(backward(rig, step))
        optimizers[step % 2].step()
        for name in nets[step % 2] if step >= 2 else []:
            expected[name] += means[name]
    optimizers[0].zero_grad(set_to_none)
    for name, (owed, weight) in balance(rig).items():
        torch.testing.assert_close(owed - weight, expected[name], rtol=0, atol=1e-4)


def balance(rig):
    owed = mean_over_ranks(rig.residuals())
    return {name: (owed[name], parameter.detach().cpu()) for name, parameter in rig.parameters.items()}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_two_nets_in_one_model_get_their_own_gradients(ranks, set_to_none):
    ranks.run(trains_two_nets, set_to_none)


# Each of these uses every result, in a way that no optimizer's step shows as it was delivered.


def only_reading(rig, optimizer, step):
    pass


def updating_by_hand(rig, optimizer, step):
    with torch.no_grad():
        for parameter in rig.model.parameters():
            parameter -= 0.1 * parameter.grad


def updating_by_hand_now_and_then(rig, optimizer, step):
    if step % 3 == 0:
        optimizer.step()
        return
    for parameter in rig.model.parameters():
        parameter.data.add_(parameter.grad, alpha=-0.1)


def optimizing_only_some(rig, optimizer, step):
    sgd([rig.model.a]).step()


def adding_up_by_hand(rig, optimizer, step):
    earlier = optimizer.__dict__.setdefault("earlier", {})
    for name, parameter in rig.parameters.items():
        if step % 2:
            parameter.grad += earlier[name]
        else:
            earlier[name] = parameter.grad.clone()
    if step % 2:
        optimizer.step()


def clipping_by_value(rig, optimizer, step):
    clip_grad_value_(rig.model.parameters(), 0.1 * (step + 1) if step < 2 else 0.01)
    optimizer.step()


def masking_the_sample(rig, optimizer, step):
    rig.model.a.grad[:48, :64] = rig.model.a.grad[48:, 32:] = 0
    (optimizer if step % 2 else sgd([rig.model.a])).step()


def uses_every_result(rank, use):
    for set_to_none, exchange in [(True, "sharded"), (False, "gather")]:
        rig = Rig(rank, exchange=exchange)
        optimizer = None if use is only_reading else sgd(rig.model.parameters())
        for step in range(6):
            rig.model.zero_grad(set_to_none)
            rig.book_inputs(backward(rig, step))
            rig.book_results()
            use(rig, optimizer, step)
            if use is masking_the_sample and step % 2 == 0:
                sgd([rig.model.b, rig.model.c, rig.model.bias]).step()
        rig.model.zero_grad(set_to_none)
        rig.check_books()


@pytest.mark.parametrize(
    "use",
    [
        only_reading,
        updating_by_hand,
        updating_by_hand_now_and_then,
        optimizing_only_some,
        clipping_by_value,
        masking_the_sample,
    ],
)
def test_a_result_that_was_used_is_never_undone(ranks, use):
    ranks.run(uses_every_result, use)


def uses_results_that_look_discarded(rank, use):
    """The books leave out the first pass, which an optimizer could have taken and did not."""
    rig = Rig(rank)
    optimizer = sgd(rig.model.parameters())
    for step in range(8):
        optimizer.zero_grad()
        inputs = backward(rig, step)
        if step > 0:
            rig.book_inputs(inputs)
            rig.book_results()
        use(rig, optimizer, step)
    optimizer.zero_grad()
    rig.check_books()


@pytest.mark.parametrize("use", [only_reading, adding_up_by_hand])
def test_only_the_first_of_the_results_that_are_read_and_cleared_is_undone(ranks, use):
    ranks.run(uses_results_that_look_discarded, use)


def turns_to_reading(rank):
    rig = Rig(rank, Probe({"a": SHAPES["a"]}))
    rig.steps([0])
    sgd(rig.model.parameters()).step()
    changed = []
    for step in range(1, 19):
        rig.model.zero_grad()
        before = rig.handle.residual("a")
        backward(rig, step)
        rig.model.zero_grad()
        changed.append(not torch.equal(rig.handle.residual("a"), before))
    assert changed == [False] * 16 + [True] * 2  # As docs/pytorch.md says.


def test_a_long_run_of_passes_without_a_step_counts_as_read(ranks_of):
    ranks_of(2).run(turns_to_reading)


def says_what_happened(rank):
    rig, twin = Rig(rank), Rig(rank)
    optimizer = sgd(rig.model.parameters())
    for step in range(3):
        assert_equal(rig.step(rig.inputs(step)), twin.step(rig.inputs(step)))
        if step:  # This would look like a skipped step.
            rig.handle.applied(1)
        else:
            optimizer.step()
        rig.step(rig.inputs((step, "unwanted")))
        rig.handle.applied(torch.zeros((), dtype=torch.float64, device=rank.device) if step else 0)
        optimizer.step()
    with pytest.raises(ValueError, match="1 element, not 4"):
        rig.handle.applied(torch.ones(4))
    with pytest.raises(ValueError, match="needs the option rollback"):
        Rig(rank, rollback=False).handle.applied(0.5)


def test_the_explicit_call_overrides_what_was_observed(ranks):
    ranks.run(says_what_happened)


def resumes(rank, folder):
    """The checkpoints fall before and after skipped steps, and while the last gradients are still there."""
    sizes = [1, 4, 1, SPIKE, SPIKE, 1, 8, 1]

    def train(rig, steps, after=lambda step: None):
        optimizer, results = sgd(rig.model.parameters()), []
        for step in steps:
            optimizer.zero_grad()
            backward(rig, step, sizes[step])
            results.append(rig.gradients())
            if clip_in_any_format(rig.model, USUAL_NORM / 2) < 100 * USUAL_NORM:
                optimizer.step()
            after(step)
        return results

    def save(step):
        states.append(saving.handle.state_dict())
        if step == 2:
            saving.handle.save(folder)

    expected = train(Rig(rank), range(8))
    saving, states = Rig(rank), []
    assert_equal(train(saving, range(8), save), expected)
    for step in (1, 2, 3, 4):
        resumed = Rig(rank, Probe().to(memory_format=torch.channels_last), SMALL_BUCKETS)
        assert (
            resumed.handle.load(folder) if step == 2 else resumed.handle.load_state_dict(states[step])
        ).exact
        assert_equal(train(resumed, range(step + 1, 8)), expected[step + 1 :])


def test_a_resume_is_exact_around_clipped_and_skipped_steps(ranks, tmp_path):
    ranks.run(resumes, tmp_path)


def looks_in_between(rank):
    rig, twin = Rig(rank), Rig(rank)
    for each in (rig, twin):
        optimizer = sgd(each.model.parameters())
        for step in range(4):
            each.step({name: (1 + step) * value for name, value in each.inputs(step).items()})
            if each is rig:
                rig.residuals(), rig.handle.stats(), rig.handle.state_dict()
            clip(each.model.parameters())
            optimizer.step()
    assert_equal(rig.residuals(), twin.residuals())


def test_reading_the_handle_before_the_step_changes_nothing(ranks):
    ranks.run(looks_in_between)


def joins_before_a_spike(rank):
    rig = Rig(rank, ddp=SMALL_BUCKETS, exchange="sharded")
    step = clipping(rig)
    with rig.ddp.join():
        for number in range(2 if rank.index == 0 else 6):
            rig.model.zero_grad()
            step(lambda number=number: backward(rig, number, SPIKE if number == 3 else 1))
    assert max(map(rms, rig.residuals().values())) < 4
    assert_same_on_all_ranks({name: each.detach().cpu() for name, each in rig.parameters.items()})


def test_a_rank_that_has_joined_follows_the_clipping_of_the_others(ranks):
    ranks.run(joins_before_a_spike)


def compiles_the_optimizer(rank):
    def loop(rig):
        optimizer = sgd(rig.model.parameters())
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return clipping(rig, optimizer)

    clips_a_spike(rank, loop)


def test_a_compiled_optimizer_is_observed(ranks_of):
    ranks_of(3).run(compiles_the_optimizer)


def never_waits(rank):
    scaler = torch.amp.GradScaler("cuda", init_scale=4)
    rig = Rig(rank, Probe(dtypes={"b": torch.bfloat16}), SMALL_BUCKETS, rebalance=False)  # A review waits.
    plain = sgd([rig.model.b])
    fused = torch.optim.Adam([rig.model.a, rig.model.c, rig.model.bias], fused=True)
    inputs = rig.inputs(0)
    try:
        for step in range(-11, 9):  # New buckets shake hands, and DDP times its first 10 steps.
            torch.cuda.set_sync_debug_mode("error" if step >= 0 else "default")
            if step != 7:
                rig.model.zero_grad(set_to_none=step % 2 == 0)
            scaler.scale(rig.ddp(inputs)).backward()
            norm = clip_grad_norm_(rig.model.parameters(), 1.0)
            if step == 4:
                rig.handle.applied(1 / norm)
            if step not in (5, 6):
                plain.step()
                scaler.step(fused)
                scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rig.handle.stats().steps == 20


def test_no_step_waits_for_cuda(ranks_of):
    ranks_of(3, "cuda").run(never_waits)


def skips_with_a_share_of_the_optimizer(rank):
    rig = Rig(rank)
    optimizer = torch.optim.SGD(list(rig.parameters.values())[rank.index :: rank.size], lr=0)
    for number in range(5):
        rig.model.zero_grad()
        backward(rig, number, SPIKE if number == 2 else 1)
        if number != 2:
            optimizer.step()
    assert_same_on_all_ranks(rig.gradients())
    assert max(map(rms, rig.residuals().values())) < 4


def test_ranks_whose_optimizers_hold_other_parameters_undo_a_skipped_step_alike(ranks):
    ranks.run(skips_with_a_share_of_the_optimizer)
