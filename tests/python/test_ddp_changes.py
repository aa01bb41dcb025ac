"""What may happen to a model after attach: early finalization, new storage, an error in backward, its end."""

import contextlib
import gc
import threading

import pytest

pytest.importorskip("torch")

import torch
from ddp_rig import SMALL_BUCKETS, Probe, Rig, assert_equal, clip_in_any_format
from ranks import is_freed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.optim.optimizer import _global_optimizer_pre_hooks

import gradwire.torch


class Ending(Probe):
    """Calls `at_end` in backward, after DDP has had the last gradient."""

    def __init__(self):
        super().__init__()
        self.at_end = lambda: None

    def forward(self, inputs):
        last = torch.zeros((), device=self.a.device, requires_grad=True).clone()
        last.register_hook(lambda _: self.at_end())
        return last + super().forward(inputs)


def finalizes_by_hand(rank, ddp, early):
    rig, twin = Rig(rank, Ending().to(memory_format=torch.channels_last), ddp), Rig(rank, ddp=ddp)
    optimizers = {each: torch.optim.SGD(each.model.parameters(), lr=0.1) for each in (rig, twin)}
    found = {}

    def update(each):
        found[each] = each.gradients()
        clip_in_any_format(each.model, 150)
        optimizers[each].step()
        each.model.zero_grad()

    def finish():
        if rig.ddp.require_manual_backward_finalization:
            rig.ddp.finalize_backward()
        update(rig)

    early_steps = 0
    for step in range(6):
        without = ("a", "bias") if ddp.get("find_unused_parameters") and step in (2, 3) else ()
        inputs = {name: (1 + step % 2) * value for name, value in rig.inputs(step, without).items()}
        rig.ddp.require_manual_backward_finalization = step != 4
        loss = rig.ddp(inputs)
        is_early = early and step != 4 and not rig.ddp.should_finalize_after_backward
        rig.model.at_end = finish if is_early else lambda: None
        loss.backward()
        if not is_early:
            finish()
        early_steps += is_early
        twin.ddp(inputs).backward()
        update(twin)
        assert_equal(found[rig], found[twin])
    assert_equal(rig.residuals(), twin.residuals())
    assert early_steps >= 3 * early


@pytest.mark.parametrize(
    ("options", "early"),
    [
        ((), True),
        (("gradient_as_bucket_view",), True),
        (("find_unused_parameters",), True),
        (("find_unused_parameters",), False),
        (("find_unused_parameters", "skip_all_reduce_unused_params"), True),
    ],
    ids=str,
)
def test_finalizing_by_hand_gives_the_same_bits(ranks, options, early):
    if not hasattr(DistributedDataParallel, "finalize_backward"):
        pytest.skip("this PyTorch has no finalize_backward")
    ranks.run(finalizes_by_hand, {**SMALL_BUCKETS, **dict.fromkeys(options, True)}, early)


def to_channels_last(model):
    model.to(memory_format=torch.channels_last)


def to_row_major(model):
    model.to(memory_format=torch.contiguous_format)


def to_new_storage(model):
    model.a.data = model.a.data.t().contiguous().t()
    model.b.data = model.b.data.clone()


def changes_storage(rank, change, ddp):
    for when in range(3):  # Before the first step, before DDP rebuilds its buckets, and after.
        model = Probe().to(memory_format=torch.channels_last) if change is to_row_major else Probe()
        rig, twin = Rig(rank, model, ddp), Rig(rank, ddp=ddp)
        for step in range(4):
            if step == when:
                change(rig.model)
            without = ("c",) if ddp.get("find_unused_parameters") and step - rank.index in (1, 2) else ()
            inputs = rig.inputs(step, without)
            assert_equal(rig.step(inputs), twin.step(inputs))
        rig.check_books()


@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "find_unused_parameters"])
@pytest.mark.parametrize("change", [to_channels_last, to_row_major, to_new_storage])
def test_a_new_memory_format_or_storage_changes_no_result(ranks, change, option):
    ranks.run(changes_storage, change, {**SMALL_BUCKETS, option: True} if option else {})


def cuts_ddp_off(rank):
    for steps in (0, 2):
        rig = Rig(rank)
        rig.steps(range(steps))
        rig.model.load_state_dict(rig.model.state_dict(), assign=True)
        with pytest.raises(RuntimeError, match=r"a has been replaced.*assign=True"):
            rig.steps([steps])

        rig = Rig(rank)
        rig.steps(range(steps))
        rig.model.half().float()
        with pytest.raises(RuntimeError, match="a has had another type or device"):
            rig.steps([steps])

    with pytest.raises(RuntimeError, match=r"use_count|swap"):  # DDP holds the parameter.
        torch.utils.swap_tensors(rig.model.b, torch.nn.Parameter(torch.ones_like(rig.model.b)))

    rig = Rig(rank)
    rig.steps([0])
    prune.identity(rig.model, "a")  # It renames the parameter, which DDP does not mind.
    rig.steps([1, 2])
    rig.check_books()


def test_a_change_after_which_ddp_would_not_average_is_refused(ranks):
    ranks.run(cuts_ddp_off)


def fail(*_):
    raise torch.OutOfMemoryError("a test's")


def fails_in_backward(rig, where):
    with contextlib.ExitStack() as stack, pytest.raises(torch.OutOfMemoryError):
        if where == "end":
            rig.model.at_end = fail
            stack.callback(setattr, rig.model, "at_end", lambda: None)
        else:
            stack.callback(rig.parameters[where].register_hook(fail).remove)
        rig.ddp(rig.inputs("failing")).backward()


def goes_on(rank, ddp, how):
    """The twin never has a pass that fails. Gradients come in the order bias, c, b, a."""
    rig, twin = Rig(rank, Ending(), ddp), Rig(rank, ddp=ddp)
    for step, where in enumerate([None, None, "a", None, "end", "bias", "b", None]):
        if where:
            rig.model.zero_grad(set_to_none=False)
            fails_in_backward(rig, where)
            if how == "wrap again":
                rig.ddp._remove_autograd_hooks()
                rig.model.zero_grad()
                rig.ddp, state = DistributedDataParallel(rig.model, **ddp), rig.handle.state_dict()
                rig.handle = gradwire.torch.attach(rig.ddp, 1.0, track_dropped=True)
                rig.handle.load_state_dict(state)
            else:
                rig.ddp._update_process_group(rig.ddp.process_group)
        inputs = rig.inputs(step)
        rig.model.zero_grad(set_to_none=False)
        (rig.ddp.forward if how == "reset and call forward" else rig.ddp)(inputs).backward()
        rig.book_inputs(inputs)
        assert_equal(rig.book_results(), twin.step(inputs))
    rig.check_books()


@pytest.mark.parametrize(
    ("how", "option"),
    [
        ("reset", None),
        ("reset", "gradient_as_bucket_view"),
        ("reset", "find_unused_parameters"),
        ("reset and call forward", None),
        ("wrap again", None),
    ],
)
def test_a_pass_that_raises_leaves_no_trace(ranks, how, option):
    ranks.run(goes_on, {**SMALL_BUCKETS, **({option: True} if option else {})}, how)


def sharers():
    gc.collect()
    return sum(issubclass(type(each), gradwire.Sharer) for each in gc.get_objects())


def ends(rank, fails):
    model = Ending().to(rank.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rig = Rig(rank, model, {**SMALL_BUCKETS, "find_unused_parameters": True})
    for step in range(2):
        rig.steps([step])
        optimizer.step()
    if fails:
        fails_in_backward(rig, "a")
    assert (sharers(), len(_global_optimizer_pre_hooks)) == (1, 1)
    del rig
    assert is_freed(lambda: (sharers(), len(_global_optimizer_pre_hooks)) == (0, 0))
    for thread in threading.enumerate():
        if thread.name.startswith("gradwire"):
            thread.join(60)
            assert not thread.is_alive()
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    # It refuses a tensor to which anything else still refers.
    torch.utils.swap_tensors(model.a, torch.nn.Parameter(torch.ones_like(model.a)))


def test_nothing_outlives_the_model_and_the_handle(ranks):
    ranks.close()  # The compiler's cache may hold an earlier test's model.
    ranks.run(ends, fails=False)
    ranks.run(ends, fails=True)
