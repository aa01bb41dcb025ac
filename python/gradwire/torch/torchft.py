"""Replicas that may die, stall and come back, on torchft's Lighthouse and Manager.

Use this module's Manager and DistributedDataParallel in place of torchft's, and call `attach`.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

try:
    import torchft
except ImportError as error:
    raise ImportError(
        f"cannot import torchft ({error}); it needs: pip install torchft==0.2.0 opentelemetry-sdk==1.39.1"
    ) from error

from torchft.manager import WorldSizeMode
from torchft.process_group import ProcessGroupDummy

from gradwire import Regrouped
from gradwire.torch import _torch_private
from gradwire.torch._ddp.parameters import parameters_of
from gradwire.torch._ddp.setup import attach_to_ddp
from gradwire.torch._fsdp.setup import attach_to_fsdp, is_sharded
from gradwire.torch._handle import Handle
from gradwire.torch._torchft.link import Link, is_connected, prepare_group, quorum_of
from gradwire.torch._torchft.member import Mark, Member
from gradwire.torch._torchft.sharer import QuorumSharer

__all__ = ["DistributedDataParallel", "Manager", "attach"]

_LOG = logging.getLogger("gradwire")
_KEY = "gradwire"


class Manager(torchft.Manager):  # type: ignore[misc]
    """torchft's Manager, with the same arguments. It regroups the model's Sharer for each new quorum.

    The quorum is synchronous, and there are no spares, since every rank of a Sharer counts in the mean.
    """

    def __init__(
        self,
        pg: Any,
        load_state_dict: Callable[[Any], None] | None,
        state_dict: Callable[[], Any] | None,
        min_replica_size: int,
        use_async_quorum: bool = False,
        **options: Any,
    ) -> None:
        if use_async_quorum:
            raise ValueError(
                "gradwire needs use_async_quorum=False: a replica must heal before it takes part"
            )
        if options.get("world_size_mode", WorldSizeMode.DYNAMIC) != WorldSizeMode.DYNAMIC:
            raise ValueError("gradwire averages over all replicas of a quorum, so it can have no spares")
        prepare_group(pg)
        self.__group = pg
        self.__heals_weights = False
        self.__member: Member | None = None
        self.__link: Link | None = None
        self.__last_quorum = -1  # The one in which the weights last changed.
        self.__is_astray = False  # Others have other weights, and torchft does not know.
        self.__progress: dict[str, int] | None = None  # The true state_dict, while torchft is shown step 0.
        super().__init__(pg, load_state_dict, state_dict, min_replica_size, use_async_quorum=False, **options)
        super().register_state_dict_fn(_KEY, self.__heal, lambda: (self.__last_quorum, self.__progress))

    @property
    def regrouped(self) -> Regrouped | None:
        """What the last change of the quorum did to this rank's residuals."""
        return self.__member.regrouped if self.__member else None

    def register_state_dict_fn(
        self, key: str, load_state_dict: Callable[[Any], None], state_dict: Callable[[], Any]
    ) -> None:
        super().register_state_dict_fn(key, load_state_dict, state_dict)
        self.__heals_weights = True

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: timedelta | None = None
    ) -> None:
        """Waits for the quorum, heals, and regroups. If any of that fails, the step will be refused."""
        if (member := self.__member) is None:
            raise RuntimeError("call gradwire.torch.torchft.attach before the first step")
        if not (allow_heal and self.__heals_weights):
            raise ValueError("replicas must heal: keep allow_heal, and give the Manager the model's state")
        member.before_quorum(self.__weights())
        if self.__is_astray:  # Only a replica that is behind gets healed.
            self.__is_astray, self.__progress = False, self.state_dict()
            self.load_state_dict(dict.fromkeys(self.__progress, 0))
        try:
            super().start_quorum(allow_heal, shrink_only, timeout)
        finally:
            progress, self.__progress = self.__progress, None
            if progress is not None:
                self.load_state_dict(progress)

        if error := self.errored():
            member.sharer.failure = error
        elif not is_connected(self.__group):
            member.sharer.failure = RuntimeError("the process group has failed, and needs a new quorum")
        elif self.__link is None or self.__link.quorum != quorum_of(self.__group):
            self.__link = Link(self.__group, member.device)
            self.__is_astray = not member.join(self.__link, self.__weights())
        self.__report(member)

    def should_commit(self, timeout: timedelta | None = None) -> bool:
        if (member := self.__member) is None or self.__link is None:
            return bool(super().should_commit(timeout))
        member.confirm()
        self.__report(member)
        step, committed = Mark(self.current_step() + 1, self.__link.quorum), False
        try:
            committed = bool(super().should_commit(timeout))
        finally:
            member.conclude(step, committed=committed)
        if committed:
            self.__last_quorum = step.quorum
        return committed

    def _attach(self, attach_to: Callable[[], Handle], scaler: torch.amp.GradScaler | None) -> Handle:
        if self.__member is not None:
            raise RuntimeError("the Manager has a model already, and serves only one")
        handle = attach_to()
        assert isinstance(handle._sharer, QuorumSharer)
        self.__member = Member(handle._sharer, handle, scaler)
        return handle

    def __weights(self) -> Mark:
        return Mark(self.current_step(), self.__last_quorum)

    def __heal(self, state: tuple[int, dict[str, int] | None]) -> None:
        self.__last_quorum, self.__progress = state

    def __report(self, member: Member) -> None:
        if (failure := member.sharer.failure) is None:
            return
        if not self.errored():
            _LOG.warning("gradwire: step %d is refused: %s", self.current_step(), failure)
            self.report_error(failure)
        if self.__link is not None:
            self.__link.give_up()


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):  # type: ignore[misc]
    """A replica of one process, for `attach`. It takes PyTorch's options, but needs no process group.

    Every parameter gets a gradient in every step, also one that no replica has used. Buffers stay local.
    """

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        if options.get("static_graph"):
            raise ValueError("static_graph changes the buckets after the first step, which a newcomer lacks")
        # While it looks for unused parameters, DDP keeps its first buckets.
        super().__init__(module, process_group=_Alone(0, 1), **options | {"find_unused_parameters": True})
        self.is_attached = False

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not self.is_attached:
            raise RuntimeError("this replica would train alone; call gradwire.torch.torchft.attach first")
        return super().forward(*inputs, **keywords)


class _Alone(ProcessGroupDummy):  # type: ignore[misc]
    """DDP's one all-reduce here counts the users of each parameter, and it drops the result of one with none.
    Another replica may have used it, so this says that all were used.
    """

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> Any:
        tensors[0].fill_(1)
        return _Done()

    def broadcast(self, tensor_list: list[torch.Tensor], opts: object) -> Any:
        return _Done()  # torchft's would keep every tensor.


class _Done(torch.distributed.Work):  # type: ignore[misc]
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


def attach(
    manager: Manager,
    model: torch.nn.Module,
    bits: float | str = "auto",
    scaler: torch.amp.GradScaler | None = None,
    **options: Any,
) -> Handle:
    """Like gradwire.torch.attach, but averages over the replicas of the Manager's quorum. It waits for none.

    `model` is this module's DistributedDataParallel, or has been given to `fully_shard` with the mesh of one
    replica. Then the call is collective over that mesh.
    """
    if not isinstance(manager, Manager):
        raise TypeError(f"attach needs a gradwire.torch.torchft.Manager, not a {type(manager)}")
    if not options.setdefault("rollback", True):
        raise ValueError("a step that loses a replica must be undone, which needs rollback")
    if is_sharded(model):
        return manager._attach(
            lambda: attach_to_fsdp(model, scaler, QuorumSharer, bits=bits, **options), scaler
        )
    ddp = _torch_private.uncompiled(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"attach needs this module's DistributedDataParallel or a sharded model, not {type(ddp)}"
        )
    for parameter in parameters_of(ddp):
        if parameter.sparse:
            raise ValueError(f"{parameter.name} has a sparse gradient, which cannot travel between replicas")
    handle = manager._attach(lambda: attach_to_ddp(ddp, scaler, QuorumSharer, bits=bits, **options), scaler)
    ddp.is_attached = True
    return handle
