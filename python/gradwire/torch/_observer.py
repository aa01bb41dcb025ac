"""Finds out what became of averaged gradients, as the factors that `Sharer.applied` takes.

It compares samples of each `.grad` with what a backward pass left there. All verdicts stay on the device, and
follow from values that the ranks have in common. In doubt a factor is NaN: the result was used as usual.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import torch

from gradwire.torch import _optimizer_steps
from gradwire.torch._samples import Sampler
from gradwire.torch._torch_private import local_part

CARRIED = -1.0

# A result that is cleared without an optimizer's step may have been discarded, or read. It counts as
# discarded only so many times in a row, spikes apart, and only while an optimizer takes results as delivered.
_MOST_DISCARDS = 16
_ALONG = 0.6  # Weights move along a result if the cosine of the two is above this.
_MOST_UPLOADS = 64

_Member = tuple[torch.Tensor, int]  # A tensor of an optimizer's, and the number of its parameter group.
_Method = TypeVar("_Method", bound=Callable[..., object])


def _no_grad(method: _Method) -> _Method:
    return cast(_Method, torch.no_grad()(method))


class Observer:
    """The owner calls `delivered` after each averaging pass, and `before_pass` ahead of the next gradient.

    Of a DTensor it sees this rank's shard. `loss_scale` is that of the Sharer.
    Calls may come on several streams that wait for each other, so only `delivered` frees what others read.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], *, loss_scale: torch.Tensor | None = None) -> None:
        self._parameters = parameters
        self._loss_scale = loss_scale
        self._rows = {id(parameter): row for row, parameter in enumerate(parameters)}
        with torch.no_grad():
            self._sampler = Sampler([local_part(parameter) for parameter in parameters])
        self._results = self._weights = self._sampler.take({})
        limits = [torch.finfo(parameter.dtype) for parameter in parameters]
        self._relative_error = self._results.new_tensor([4 * limit.eps for limit in limits])
        self._absolute_error = self._results.new_tensor([2 * limit.eps * limit.tiny for limit in limits])
        self._discards_left = self._results.new_zeros(len(parameters))
        self._last_used_size = self._results.new_full((), math.inf)
        # The rows with a result that was discarded since their last step.
        self._has_discarded = self._results.new_zeros(len(parameters), dtype=torch.bool)
        self._adds_up_results = self._results.new_zeros((), dtype=torch.bool)
        self._has_sought_optimizers = False
        self._waiting: set[int] = set()  # The rows whose result no optimizer has stepped on.
        self._optimized: set[int] = set()  # The rows whose own tensor has been in an optimizer's step.
        self._pass_has_begun = True
        self._uploads: dict[tuple[int, ...], torch.Tensor] = {}
        self._factors = self._results.new_full((len(parameters),), math.nan)
        self._given = self._factors.clone()
        self._is_given = False
        _optimizer_steps.listen(self._before_step)

    @property
    def factors(self) -> torch.Tensor:
        """What is known of the last results, with one element for each parameter. It changes in place."""
        return self._given if self._is_given else self._factors

    @property
    def is_waiting(self) -> bool:
        """Whether some of the last results may yet be carried into the next pass."""
        return bool(self._waiting) and not self._is_given

    def watches(self, parameters: Sequence[torch.Tensor]) -> bool:
        return list(map(id, parameters)) == list(self._rows)

    @_no_grad
    def override(self, factor: float | torch.Tensor) -> None:
        """The factor of the last results, whatever is observed."""
        if not isinstance(factor, torch.Tensor):
            self._given.fill_(factor)
        elif factor.numel() == 1:
            self._given.copy_(local_part(factor).reshape(1))
        else:
            raise ValueError(f"the factor must have 1 element, not {factor.numel()}")
        self._is_given = True

    @_no_grad
    def delivered(self) -> None:
        """Every `.grad` now holds its result."""
        self.forget()
        if len(self._uploads) > _MOST_UPLOADS:
            self._uploads.clear()
        gradients = self._gradients(range(len(self._parameters)))
        self._waiting = set(gradients)
        self._results = self._sampler.take(gradients)
        self._weights = self._sample_weights()
        self._pass_has_begun = False

    def forget(self) -> None:
        """There are no results to follow until the next delivery."""
        self._waiting, self._is_given = set(), False
        self._factors.fill_(math.nan)

    def resumed(self, optimized: Collection[int]) -> None:
        """A checkpoint has been loaded, before which optimizers took the results of these parameters."""
        self.forget()
        self._discards_left.copy_(self._mask(optimized) * _MOST_DISCARDS)
        self._has_sought_optimizers = bool(optimized)

    def before_pass(self) -> None:
        """A backward pass is about to add to some `.grad`. Only the first call after a delivery counts."""
        if self._pass_has_begun:
            return
        self._pass_has_begun = True
        if self._waiting and not self._is_given:
            self._record(self.factors_so_far())

    @_no_grad
    def factors_so_far(self, *, as_if_cleared: bool = False) -> torch.Tensor:
        """The factors if the next pass began now. A process that resumes finds its gradients cleared."""
        if self._is_given or not self._waiting:
            return self.factors
        self._seek_optimizers()
        gradients = {} if as_if_cleared else self._gradients(self._waiting)
        waiting = self._mask(self._waiting) & self._undecided()
        present = self._mask(gradients)
        kept = self._sampler.take(gradients).ne(0).any(dim=1) & waiting
        telling = self._results.ne(0).any(dim=1)
        carried = kept | (waiting & present & ~telling & kept.any())

        # A pass that was not finite is of no use to any loop.
        suspect = waiting & ((self._discards_left > 0) | self._results.isnan().any())
        cleared = suspect & (~present | ~(kept & suspect).any())
        discarded = cleared & (cleared & telling).any() & ~self._applied_by_hand(cleared & telling)
        factors = self._factors.masked_fill(carried, CARRIED).masked_fill(discarded, 0)

        # Another rank's optimizer may hold the parameters that ours do not, and all ranks must undo alike.
        strays = waiting & ~kept & ~self._mask(self._optimized)
        is_skipped = (factors == 0).any() & ~(factors > 0).any()
        return factors.masked_fill(strays & is_skipped & ~self._applied_by_hand(strays & telling), 0)

    def _seek_optimizers(self) -> None:
        """The first result may be discarded too. An optimizer that has not stepped vouches for only one.

        A shard needs more, since it cannot see that a loss scaler's first steps overflow in another.
        """
        if self._has_sought_optimizers or self._optimized:
            return
        self._has_sought_optimizers = True
        held = _optimizer_steps.optimized_tensors()
        rows = {row for key, row in self._rows.items() if key in held}
        is_sharded = any(local_part(each) is not each for each in self._parameters)
        self._discards_left.copy_(self._mask(rows) * (_MOST_DISCARDS if is_sharded else 1))

    def _applied_by_hand(self, rows: torch.Tensor) -> torch.Tensor:
        """Whether these weights have moved along their results. Clamping or decaying them does not count."""
        moves = self._sample_weights() - self._weights
        moved = rows & moves.ne(0).any(dim=1)
        directions = [each / each.abs().amax(dim=1, keepdim=True) for each in (moves, self._results)]
        along = torch.cosine_similarity(*directions, dim=1).abs().nan_to_num(0)
        return (along * moved).sum() > _ALONG * moved.sum()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The first step after a delivery counts. A wrapper's comes before that of what it wraps."""
        if not self._waiting:
            return
        own: dict[int, _Member] = {}
        others: list[_Member] = []
        for group, settings in enumerate(optimizer.param_groups):
            for tensor in settings["params"]:
                if (row := self._rows.get(id(tensor))) is not None:
                    own[row] = (tensor, group)
                else:
                    others.append((tensor, group))
        self._optimized.update(own)
        self._waiting -= self._compare(optimizer, own, are_own=True)
        if others and not self._waiting <= self._optimized:
            self._compare(optimizer, self._find_master_copies(others), are_own=False)

    def _find_master_copies(self, members: Sequence[_Member]) -> dict[int, _Member]:
        """Guesses by shape and order. Their gradients have to bear the guess out."""
        rows: dict[torch.Size, list[int]] = {}
        for row, parameter in enumerate(self._parameters):
            if row not in self._optimized:
                rows.setdefault(parameter.shape, []).append(row)
        copies: dict[torch.Size, list[_Member]] = {}
        for member in members:
            if type(member[0].grad) is torch.Tensor:
                copies.setdefault(member[0].shape, []).append(member)
        return {
            row: member
            for shape, alike in copies.items()
            if len(alike) == len(rows.get(shape, ()))
            for row, member in zip(rows[shape], alike, strict=True)
        }

    @_no_grad
    def _compare(
        self, optimizer: torch.optim.Optimizer, members: Mapping[int, _Member], *, are_own: bool
    ) -> set[int]:
        """Records the factors of the waiting rows that have a gradient here, and gives those rows."""
        count = len(optimizer.param_groups)
        gradients, numbers = {}, [count] * len(self._parameters)
        for row, (tensor, group) in members.items():
            if row in self._waiting and (gradient := tensor.grad) is not None:
                gradients[row], numbers[row] = local_part(gradient), group
        if not gradients:
            return set()
        groups = self._upload(numbers)
        stepped = (groups < count) & self._undecided()

        seen, sizes = self._sampler.take(gradients), self._results.abs()
        peak, seen_peak = sizes.amax(dim=1), seen.abs().amax(dim=1)
        ratio = seen_peak / peak
        error = (seen - ratio.nan_to_num(0, 0, 0)[:, None] * self._results).abs().amax(dim=1)
        misfit = stepped & (error > self._relative_error * seen_peak + self._absolute_error)
        all_fit = ~misfit.any()
        scaled = stepped & ~misfit & (ratio > 0) & ratio.isfinite()
        # Rounded values often have one magnitude, and then clipping by value looks like scaling.
        proven = scaled & (sizes.where(sizes > 0, math.inf).amin(dim=1) < 0.75 * peak)
        scaled = proven | (scaled & all_fit) if are_own else scaled & all_fit & proven.any()

        found = ratio.where(scaled, math.nan)
        blank = stepped & (peak == 0) & all_fit
        found = _common_values(found, groups, count + 1).where(blank, found)
        if self._loss_scale is not None:
            found = found * self._scalar(self._loss_scale)
        # A GradScaler leaves it to a fused optimizer to unscale, and to skip the step.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            found = found / self._scalar(scale)
        if are_own:
            zeroed = (seen_peak.amax() == 0) & (stepped & (peak > 0)).any()
            found = found.masked_fill(zeroed & (self._discards_left > 0), 0)
            if (overflows := getattr(optimizer, "found_inf", None)) is not None:
                found = found.masked_fill(self._scalar(overflows) > 0, 0)

        # A loop that builds its own gradients may be adding up the results that it clears. Once that has
        # happened, its later steps of a single pass must not make them count as discarded again.
        foreign = ((seen != 0) & (seen * self._results <= 0)).any(dim=1) & misfit
        self._adds_up_results |= (foreign & self._has_discarded).any()
        self._has_discarded &= ~stepped
        self._discards_left.masked_fill_(stepped & ~all_fit, 0).masked_fill_(
            stepped & (found > 0), _MOST_DISCARDS
        ).masked_fill_(self._adds_up_results, 0)
        self._last_used_size.copy_(self._results.norm().where((found > 0).any(), self._last_used_size))
        self._record(found.where(stepped, self._factors))
        return set(gradients)

    def _record(self, factors: torch.Tensor) -> None:
        discarded = (factors == 0) & self._undecided()
        is_ordinary = self._results.norm() < 2 * self._last_used_size
        self._discards_left.sub_((discarded & is_ordinary).float())
        self._has_discarded |= discarded & is_ordinary
        self._factors.copy_(factors)

    def _undecided(self) -> torch.Tensor:
        return ~(self._factors >= 0)

    def _gradients(self, rows: Iterable[int]) -> dict[int, torch.Tensor]:
        return {
            row: local_part(gradient) for row in rows if (gradient := self._parameters[row].grad) is not None
        }

    def _sample_weights(self) -> torch.Tensor:
        return self._sampler.take(dict(enumerate(map(local_part, self._parameters))))

    def _mask(self, rows: Collection[int]) -> torch.Tensor:
        return self._upload([row in rows for row in range(len(self._parameters))]) > 0

    def _upload(self, numbers: Sequence[int]) -> torch.Tensor:
        """A copy from pageable memory would wait for the GPU."""
        key = tuple(numbers)
        if key not in self._uploads:
            host = torch.tensor(key, dtype=torch.int64, device="cpu", pin_memory=self._factors.is_cuda)
            self._uploads[key] = host.to(self._factors.device, non_blocking=True)
        return self._uploads[key]

    def _scalar(self, value: torch.Tensor | float) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(self._factors.device)
        return self._factors.new_full((), value)


def _common_values(values: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    """For each element, the value on which its group agrees, leaving NaN aside. Without one it is NaN."""
    highest = values.new_zeros(count).scatter_reduce_(0, groups, values.nan_to_num(0), "amax")
    lowest = highest.scatter_reduce(0, groups, values.nan_to_num(math.inf), "amin")
    return highest.where((highest > 0) & (lowest > 0.97 * highest), math.nan).take(groups)
