"""gradwire's collectives on a process group of torchft's. The private names of torchft are all here."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import cast

import numpy as np
import torch
import torchft
from torchft.futures import context_timeout, stream_timeout

from gradwire import Span, Transport
from gradwire.torch._process_group import Connections, Gloo, Nccl

_TAG = 0x67726164  # Far from the small tags of torchft's checkpoints, and of most callers.


def check_group(group: object) -> None:
    if not isinstance(group, torchft.ProcessGroupGloo | torchft.ProcessGroupNCCL):
        raise TypeError(f"gradwire needs torchft's ProcessGroupGloo or ProcessGroupNCCL, not {type(group)}")


def quorum_of(group: torchft.process_group.ProcessGroupWrapper) -> int:
    """The number of the quorum for which the group was last configured."""
    return cast(int, group._quorum_id)


class Link:
    """The replicas of one quorum. Their waits have the group's timeout."""

    def __init__(self, group: torchft.process_group.ProcessGroupWrapper, device: torch.device) -> None:
        self.quorum = quorum_of(group)
        timeout: timedelta = group._timeout
        self._collectives: Gloo | Nccl
        self._connections = None
        if isinstance(group, torchft.ProcessGroupNCCL):
            if device.type != "cuda":
                raise ValueError(f"the Manager has a ProcessGroupNCCL, but the model is on {device}")
            self._collectives = _WatchedNccl(group, device, timeout)
        else:
            self._connections = Connections(group.parent)
            self._collectives = Gloo(group.parent, device, timeout, self._connections, _TAG)
        self.transport = Transport.over(self._collectives, timeout=timeout.total_seconds())

    def gather(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Collective. Those of each replica."""
        table = np.array([numbers] * self.transport.ranks, np.int64)
        self._collectives.all_gather_host(Span(table.ctypes.data, table.nbytes, "uint8"))
        return list(map(tuple, table.tolist()))

    def give_up(self) -> None:
        """With gloo the peers then stop waiting for this replica. With NCCL they wait until the timeout."""
        if self._connections is not None:
            own = self.transport.rank
            self._connections.fail([peer for peer in range(self.transport.ranks) if peer != own])


class _WatchedNccl(Nccl):
    """torchft's group has no all-to-all on lists, so this goes round it, and needs a deadline of its own.

    An aborted collective raises nothing. The Manager asks the group for errors before it commits.
    """

    def __init__(self, group: torchft.ProcessGroupNCCL, device: torch.device, timeout: timedelta) -> None:
        super().__init__(group.parent, device)
        self._owner = group
        self._quorum = quorum_of(group)
        self._timeout = timeout

    def all_gather_host(self, data: Span) -> None:
        super().all_gather_host(data)
        if error := self._owner.errored():
            raise RuntimeError("the group was aborted") from error

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with context_timeout(self._abort, self._timeout):
            yield
        stream_timeout(self._abort, self._timeout)

    def _abort(self) -> None:
        if quorum_of(self._owner) == self._quorum:  # A deadline may outlast its quorum.
            self._owner.abort()
