"""Lets torch.distributed.checkpoint load a state that is shorter than today's.

It reads a checkpoint into the tensors of a state_dict, and refuses any of another size. A state without
shaping, as version 0.1.0 wrote them all, is shorter than the one that it must be read into.
"""

from typing import Any

import torch


class _Capacity(int):
    """A length that also passes for any smaller one. It is stored as a plain number."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and int(other) <= int(self)

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Room(torch.Tensor):  # type: ignore[misc]
    """Bytes whose beginning a shorter tensor can be loaded into. It is stored as a plain tensor."""

    def size(self, *args: Any, **kwargs: Any) -> Any:
        size = self.as_subclass(torch.Tensor).size(*args, **kwargs)
        return torch.Size(map(_Capacity, size)) if isinstance(size, torch.Size) else size

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor).clone()
