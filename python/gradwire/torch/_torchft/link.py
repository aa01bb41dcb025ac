"""gradwire's collectives on a process group of torchft's. Its private names are here and in nccl.py."""

from collections.abc import Sequence
from datetime import timedelta
from typing import cast

import numpy as np
import torch
import torchft

from gradwire import Error, ErrorCode, Span, Transport
from gradwire.torch._process_group import Connections, Gloo
from gradwire.torch._torchft.nccl import WatchedNccl, outlive_errors

_TAG = 0x67726164  # Far from the small tags of torchft's checkpoints, and of most callers.


def prepare_group(group: object) -> None:
    if not isinstance(group, torchft.ProcessGroupGloo | torchft.ProcessGroupNCCL):
        raise TypeError(f"gradwire needs torchft's ProcessGroupGloo or ProcessGroupNCCL, not {type(group)}")
    if isinstance(group, torchft.ProcessGroupNCCL):
        outlive_errors()


def quorum_of(group: torchft.process_group.ProcessGroupWrapper) -> int:
    """The number of the quorum for which the group was last configured."""
    return cast(int, group._quorum_id)


def is_connected(group: torchft.process_group.ProcessGroupWrapper) -> bool:
    """A group that was aborted, or could not be configured, stays so until the quorum changes."""
    return group._pg is not None


def is_lost_peer(error: Error) -> bool:
    return error.code in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT)


class Link:
    """The replicas of one quorum. Their waits have the group's timeout."""

    def __init__(self, group: torchft.process_group.ProcessGroupWrapper, device: torch.device) -> None:
        self.quorum = quorum_of(group)
        timeout: timedelta = group._timeout
        self._collectives: Gloo | WatchedNccl
        self._connections = None
        self._confirmations = 0
        if isinstance(group, torchft.ProcessGroupNCCL):
            self._collectives = _nccl_on(group, device, timeout)
        else:
            self._connections = Connections(group.parent)
            self._collectives = Gloo(group.parent, device, timeout, self._connections, _TAG)
        # An aborted NCCL collective may hand garbage to peers, who then finish without an error.
        self.may_pass_garbage = isinstance(self._collectives, WatchedNccl)
        self.transport = Transport.over(self._collectives, timeout=timeout.total_seconds())

    def gather(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Collective. Those of each replica."""
        table = np.zeros((self.transport.ranks, len(numbers)), np.int64)
        table[self.transport.rank] = numbers
        try:
            self._collectives.all_gather_host(Span(table.ctypes.data, table.nbytes, "uint8"))
        except Exception as error:  # PyTorch's type for a lost peer varies with the backend.
            raise Error(f"a replica was lost: {error}", ErrorCode.TRANSPORT) from error
        return list(map(tuple, table.tolist()))

    def confirm(self) -> None:
        """Collective, once this replica's step has run. Raises unless its results can be trusted.

        Each replica says that it was not aborted, in words that no earlier message had.
        """
        if not isinstance(self._collectives, WatchedNccl):
            return
        self._confirmations += 1
        words = (_TAG, self.quorum, self._confirmations)
        if self._collectives.is_aborted() or set(self.gather(words)) != {words}:
            raise Error("a replica's collectives were aborted", ErrorCode.TRANSPORT)

    def give_up(self) -> None:
        """With gloo the peers then stop waiting for this replica. With NCCL they wait until the timeout."""
        if self._connections is not None:
            own = self.transport.rank
            self._connections.fail([peer for peer in range(self.transport.ranks) if peer != own])


def _nccl_on(group: torchft.ProcessGroupNCCL, device: torch.device, timeout: timedelta) -> WatchedNccl:
    if device.type != "cuda":
        raise ValueError(f"the Manager has a ProcessGroupNCCL, but the model is on {device}")
    return WatchedNccl(group, device, timeout)
