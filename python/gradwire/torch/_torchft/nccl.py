"""Collectives on torchft's NCCL group, whose failure must not end the process."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torchft.futures import context_timeout, stream_timeout

from gradwire import Span
from gradwire.torch._process_group import Nccl

# After an error in any NCCL group, the monitor of the process's first one would dump a trace, and then end
# the process. It reads this when it starts, which for a sharded replica is long before there is a Manager.
_DUMPS = "TORCH_NCCL_DUMP_ON_TIMEOUT"
_IS_IMPORTED_LATE = _DUMPS not in os.environ and dist.is_initialized()
os.environ.setdefault(_DUMPS, "0")


def outlive_errors() -> None:
    """For the NCCL groups that are made from now on.

    NCCL reports a dead peer's closed socket. PyTorch's watchdog would then hold up the group for a minute,
    and end the process. torchrun sets the first variable for that, so a value that is there does not count.
    """
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="0")
    if _IS_IMPORTED_LATE or os.environ.get(_DUMPS) != "0":
        warnings.warn(
            f"gradwire: set {_DUMPS}=0 before init_process_group, or PyTorch may end this process some "
            "minutes after a replica has died",
            stacklevel=4,
        )


class WatchedNccl(Nccl):
    """torchft's group has no all-to-all on lists, so this goes round it, and needs a deadline of its own.

    A collective that is aborted after it was queued raises nothing, and leaves garbage.
    """

    def __init__(self, group: torchft.ProcessGroupNCCL, device: torch.device, timeout: timedelta) -> None:
        super().__init__(group.parent, device)
        self._owner = group
        self._timeout = timeout
        self._is_overdue = False

    def is_aborted(self) -> bool:
        """It waits for the current stream."""
        return self._owner.errored() is not None or self._is_overdue

    def all_gather_host(self, data: Span) -> None:
        super().all_gather_host(data)
        if self.is_aborted():
            raise RuntimeError("the group was aborted")

    def _give_up(self) -> None:
        """On the timer's thread. The owner's abort could end after the next quorum, and drop its group."""
        self._is_overdue = True
        self._group.abort()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        give_up = weakref.WeakMethod(self._give_up)  # A deadline may outlast its quorum's connections.

        def abort() -> None:
            if method := give_up():
                method()

        with context_timeout(abort, self._timeout):
            try:
                yield
            except ValueError as error:
                # PyTorch does not know this group, and so fails while it logs the real error.
                raise error.__context__ or error from None
        stream_timeout(abort, self._timeout)
