"""FSDP2 has no public view of what it reduces, and when. A new version of PyTorch is checked against this."""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

# It replaces a flat gradient by the mean over the replicas, or by the sum if its second argument is true.
Reduce = Callable[[torch.Tensor, bool], None]
Call = Callable[[], None]

_END_OF_PASS = "_root_post_backward_final_callback"


class Member:
    """One of FSDP's parameters. It does not keep the model alive."""

    def __init__(self, member: Any) -> None:
        self.identity = id(member)
        self._member: Any = weakref.proxy(member)

    @property
    def sharded(self) -> Any:
        """The DTensor that has the gradient. A loader may replace it, and FSDP notices that only later."""
        is_sharded = self._member.sharded_state.name == "SHARDED"
        return self.in_module if is_sharded else self._member.sharded_param

    @property
    def in_module(self) -> torch.Tensor:
        """What its module has now, which after a forward pass may be unsharded."""
        place = self._member._module_info
        tensor: torch.Tensor = getattr(place.module, place.param_name)
        return tensor

    def offsets(self) -> tuple[int, ...]:
        """Where this rank's shard begins in the whole parameter."""
        return tuple(self.sharded.__create_chunk_list__()[0].offsets)


class Packing(NamedTuple):
    """A flat gradient. It lacks the parameters that had none, and has the others in an order of FSDP's."""

    rooms: list[tuple[int, int]]  # Each member's identity and its elements, with the padding.
    divisor: float  # FSDP divides the result by it.


def packing_in_progress() -> Packing:
    """For a Reduce. FSDP passes none of this on, so it is read from the calling function."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "foreach_reduce":
        frame = frame.f_back
    if frame is None:
        raise RuntimeError(
            f"gradwire cannot tell which gradients FSDP reduces in PyTorch {torch.__version__}"
        )
    names = frame.f_locals
    rooms = [(id(member), member.padded_sharded_param_size.numel()) for member in names["fsdp_params"]]
    return Packing(rooms, names["postdivide_factor"] or 1)


class Unit:
    """The parameters that one `fully_shard` call manages on one mesh."""

    def __init__(self, module: FSDPModule, group: Any, *, is_only: bool) -> None:
        self._module, self._group, self._is_only = module, group, is_only
        self.identity = id(group)  # Several modules may share a unit.
        self.device: torch.device = group.device
        self.members = [Member(member) for member in group.fsdp_params]
        self.shards: dist.ProcessGroup | None = getattr(group.mesh_info, "shard_process_group", None)
        self.replicas: dist.ProcessGroup | None = getattr(group.mesh_info, "replicate_process_group", None)

    @classmethod
    def all_of(cls, module: FSDPModule) -> list["Unit"]:
        state = module._get_fsdp_state()
        has_many = hasattr(state, "_fsdp_param_groups")
        groups = list(filter(None, state._fsdp_param_groups if has_many else [state._fsdp_param_group]))
        return [cls(module, group, is_only=len(groups) == 1) for group in groups]

    @property
    def is_taken(self) -> bool:
        """Whether something else has the place that `install` needs."""
        if self.replicas is None:
            return self._group._all_reduce_hook is not None
        custom = getattr(self._group, "_all_reduce_comm", None)
        is_default = custom is None or type(custom).__name__ == "DefaultAllReduce"
        return not is_default or isinstance(self.replicas, _StandIn)

    def trained_elements(self) -> int:
        """On all shards together."""
        return sum(member.sharded.numel() for member in self.members if member.sharded.requires_grad)

    def reduce_dtype(self) -> torch.dtype:
        """The type of the flat gradient, or a wider one. FSDP itself settles it only in the first pass."""
        policy = self._group.fsdp_params[0].mp_policy
        if dtype := policy.reduce_dtype or (policy.param_dtype if torch.__version__ < "2.15" else None):
            return dtype
        trained = [member.sharded for member in self.members if member.sharded.requires_grad]
        dtypes = [dtype for each in trained for dtype in (each.dtype, getattr(each, "grad_dtype", None))]
        return functools.reduce(torch.promote_types, filter(None, dtypes))

    def install(self, reduce: Reduce) -> None:
        """In place of the all-reduce across replicas. On a mesh without any, after the reduce-scatter."""
        group = self._group
        if self.replicas is None:
            group._all_reduce_hook = lambda flat: reduce(flat, _has_divide_factor(group))
        elif not hasattr(FSDPModule, "set_custom_all_reduce"):
            stand_in = _StandIn(self.replicas, reduce)
            group.mesh_info = copy.copy(group.mesh_info)  # Other models may have the same.
            group.mesh_info.replicate_process_group = stand_in
            group.post_backward = functools.partial(stand_in.call, group.post_backward)
        elif self._is_only:
            self._module.set_custom_all_reduce(_AllReduce(reduce))
        else:
            group._all_reduce_comm = _AllReduce(reduce)


def follow_passes(module: FSDPModule, computed: Call, reduced: Call, failed: Call) -> None:
    """`computed` comes once a backward pass has queued its last gradient, and `reduced` after its last
    reduction. `failed` follows the reset after an error. A forward pass raises if its root is not followed.
    """
    state = module._get_fsdp_state()
    for name, before, after in [
        ("_lazy_init", lambda: None, lambda: _require_followed_root(state)),
        (_END_OF_PASS, computed, reduced),
        ("finalize_backward", computed, reduced),
        ("_reset_iter_state", lambda: None, failed),
    ]:
        if hasattr(state, name):
            setattr(state, name, _between(before, getattr(state, name), after))


def _require_followed_root(state: Any) -> None:
    """Only the root hears of the end of a pass, and FSDP finds it in the first forward pass."""
    if _END_OF_PASS not in vars(state._state_ctx.all_states[0]):
        raise RuntimeError(
            "gradwire is attached to only a part of the sharded model; give attach the outermost module that "
            "fully_shard was given, and call it after the last fully_shard"
        )


def _between(before: Call, method: Callable[..., None], after: Call) -> Any:
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        before()
        method(*arguments, **keywords)
        after()

    return torch.compiler.disable(wrapper)


def _has_divide_factor(group: Any) -> bool:
    """Hybrid sharding then sums over the replicas. PyTorch 2.7 has no such field, and always averages."""
    return getattr(group, "gradient_divide_factor", None) is not None


class _AllReduce:
    def __init__(self, reduce: Reduce) -> None:
        self._reduce = reduce

    def __call__(
        self, tensor: torch.Tensor, group: object, op: dist.ReduceOp, async_op: bool = False
    ) -> None:
        sums, averages = op == dist.ReduceOp.SUM, op == dist.ReduceOp.AVG
        if not (sums or averages):
            raise ValueError(f"gradwire sums or averages over the replicas, and FSDP asks for {op}")
        self._reduce(tensor, sums)


class _StandIn:
    """Takes the place of the replicas' group in one unit, where `dist.all_reduce` is its only user."""

    def __init__(self, group: dist.ProcessGroup, reduce: Reduce) -> None:
        self._all_reduce = _AllReduce(reduce)
        self._error: Exception | None = None
        self.rank, self.size = group.rank, group.size

    def allreduce(self, tensors: list[torch.Tensor], options: dist.AllreduceOptions) -> "_StandIn":
        try:
            self._all_reduce(tensors[0], self, options.reduceOp)
        except Exception as error:
            self._error = error
        return self

    def wait(self) -> None:
        """The work is on the current stream already."""

    def call(self, post_backward: Callable[..., None], *arguments: Any) -> None:
        """Raises outside `dist.all_reduce`, which would hide the error behind one about this group."""
        post_backward(*arguments)
        error, self._error = self._error, None
        if error is not None:
            raise error
