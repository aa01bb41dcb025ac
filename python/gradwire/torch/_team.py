"""The ranks that train one model."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import torch.distributed as dist

from gradwire import Collectives, Error, ErrorCode, Span, Transport

_Value = TypeVar("_Value")


class Team:
    """Its ranks are the product of some groups, so it needs no group of its own.

    `replicas` has the ranks that hold the same shard as this one, and is None if there is only this one.
    `inside` has the other dimensions of the mesh.
    """

    def __init__(self, replicas: dist.ProcessGroup | None, inside: Sequence[dist.ProcessGroup] = ()) -> None:
        self.replicas = replicas
        self.inside = inside
        self._groups = [*inside, *([] if replicas is None else [replicas])]
        self.rank, self.size = 0, 1
        for group in self._groups:
            self.rank += self.size * group.rank()
            self.size *= group.size()
        self.shards = self.size // (1 if replicas is None else replicas.size())

    def gather(self, value: _Value) -> list[_Value]:
        """Collective. The value of each rank, by `rank`. Those of one replica lie together."""
        values = [value]
        for group in self._groups:
            parts: list[list[_Value]] = [[] for _ in range(group.size())]
            dist.all_gather_object(parts, values, group)
            values = [each for part in parts for each in part]
        return values

    def together(self, work: Callable[[], _Value]) -> _Value:
        """Collective. If `work` raises on any rank, all ranks raise."""
        try:
            result = work()
        except Exception as error:
            code = error.code if isinstance(error, Error) else ErrorCode.INVALID_ARGUMENT
            self.gather((f"rank {dist.get_rank()} failed: {error}", code))
            raise
        failures: list[tuple[str, ErrorCode] | None] = self.gather(None)
        for failure in filter(None, failures):
            raise Error(*failure)
        return result

    def transport(self) -> Transport:
        """One for a few numbers now and then. Its waits have the deadlines of the groups."""
        return Transport.over(cast(Collectives, _Gathering(self)))

    def of_this_shard(self, values: Sequence[_Value]) -> Iterable[_Value]:
        """From what `gather` gave."""
        return values[self.rank % self.shards :: self.shards]


class _Gathering:
    device, queued = "cpu", False

    def __init__(self, team: Team) -> None:
        self._team, self.rank, self.ranks = team, team.rank, team.size

    def all_to_all(self, sent: Sequence[Span], received: Sequence[Span], stream: int) -> None:
        parts = self._team.gather([span.numpy().copy() for span in sent])
        for span, part in zip(received, parts, strict=True):
            span.numpy()[:] = part[self.rank]
